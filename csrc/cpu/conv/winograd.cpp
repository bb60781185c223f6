// The Winograd convolution, for 3 x 3 windows in float32, bfloat16 and float16. For a group of
// squares it transforms the inputs; then for each slab of output channels it runs 36 matrix
// products (squares x inputs) (inputs x slab), transforms them back and stores.
//
// Transformed weights are four times the weight's size. A layer with many squares transforms them
// all first. One with few has each thread transform a chunk just before it uses it, inside L2.
#include "cpu/conv/epilogue.h"
#include "cpu/conv/prefetch.h"
#include "cpu/conv/weights.h"
#include "cpu/conv/winograd_transforms.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kColumns = kSlab<float>, kStep = kLanes<float>;

// Input channels in a chunk. Its transformed weights may fill most of L2.
inline int most_depth() {
  const int64_t fitting = Caches::get().second * 3 / 5 / (kPoints * kColumns * sizeof(float));
  return int(std::clamp<int64_t>(fitting / kStep * kStep, 64, 128));
}

// Transformed weights that all threads share must stay in L3, beside the signals.
inline int64_t most_resident() {
  return std::min<int64_t>(Caches::get().third / 4, kKeptBytes) / sizeof(float);
}

// Squares in a group: enough to pay for reading the weights from L2 or L3, or for transforming
// them.
constexpr int kSmallGroup = 12, kMediumGroup = 24, kLargeGroup = 96;

// The weights that join source plane p to target plane q, for one slab and one chunk of inputs.
struct Panel {
  int q, slab, p, chunk;
};

// What all threads share.
struct Layer {
  const ConvStep& step;
  Dtype dtype;
  int slabs;
  InputLayout layout;
  uint64_t used[kMaxPlanePairs] = {};

  int panels_in_slab() const { return step.pass.source_planes * layout.chunks; }
  int panels() const { return slabs * step.pass.target_planes * panels_in_slab(); }
  // In the order of their use.
  Panel panel(int index) const {
    const int outer = index / panels_in_slab(), inner = index % panels_in_slab();
    const int planes = step.pass.target_planes;
    return {outer % planes, outer / planes, inner / layout.chunks, inner % layout.chunks};
  }
  int64_t panel_size() const { return kPoints * odd_lines<float>(layout.depth * kColumns); }
  int64_t packed_size() const { return step.weight.taps * layout.depth * kColumns; }
  int columns(int slab) const { return std::min(kColumns, step.out.channels - slab * kColumns); }
};

class Worker {
 public:
  Worker(const Layer& layer, int most_squares, float* buffer)
      : layer_(layer),
        step_(layer.step),
        layout_(layer.layout),
        most_(most_squares),
        sums_stride_(odd_lines<float>(most_squares * kColumns)),
        packed_(buffer),
        sums_(packed_ + layer.packed_size()),
        inputs_(sums_ + kPoints * sums_stride_),
        transform_input_(step_.pass, Sources::of(step_), layer.dtype, layout_),
        prefetcher_(step_.pass, layer.dtype, step_.x, step_.out, step_.residual),
        targets_(step_.out, step_.residual, layer.dtype,
                 step_.pass.target_planes * most_ * kSquarePixels) {}

  static int64_t buffer_size(const Layer& layer, int most_squares) {
    return layer.packed_size() + kPoints * odd_lines<float>(most_squares * kColumns) +
           layer.layout.offset(layer.step.pass.source_planes, 0);
  }

  // Writes (points, inputs, kColumns).
  void transform_weights(const Panel& panel, float* points) {
    const Range ins = layout_.chunk(panel.chunk);
    const int64_t size = ins.size() * kColumns, stride = odd_lines<float>(size);
    const float* taps[kWindow];
    Range needed{step_.weight.taps, 0};
    for (int spot = 0; spot < kWindow; ++spot) {
      const int64_t tap = step_.pass.tap(panel.q, panel.p, spot);
      taps[spot] = tap < 0 ? nullptr : packed_ + tap * size;
      if (tap >= 0) needed = {std::min(needed.begin, tap), std::max(needed.end, tap + 1)};
    }
    pack_weights(some_taps(step_.weight, needed), panel.slab, ins, packed_ + needed.begin * size);
    for (int64_t at = 0; at < size; at += kStep) {
      transform<TapsToPoints>(
          [&](int y, int x) OSLO_INLINE_LAMBDA {
            return taps[3 * y + x] ? load(taps[3 * y + x] + at) : Floats{};
          },
          PointWriter{points + at, stride});
    }
  }

  // Takes up a group, and marks its squares whose values are not even in `wild`, unless that is
  // null.
  void transform_inputs(const Square* squares, int count, uint8_t* wild) {
    count_ = count;
    for (int n = 0; n < round_up(count, kTileRows); ++n) {
      const Values values = transform_input_(squares[std::min(n, count - 1)], inputs_, n);
      if (values != Values::even && wild && n < count) wild[n] = true;
    }
    for (int q = 0; q < step_.pass.target_planes; ++q) {
      for (int n = 0; n < count; ++n) {
        targets_.write<kSquare, kSquare>(squares[n].sample, squares[n].targets(step_.pass, q),
                                         (q * most_ + n) * kSquarePixels);
      }
    }
  }

  void prefetch_rows(const Squares& squares, Range next, int slabs) {
    int64_t products = 0;
    for (const uint64_t points : layer_.used) products += __builtin_popcountll(points);
    prefetcher_.start(squares, next,
                      products * layout_.chunks * slabs * ceil_div(count_, kTileRows));
  }

  void prefetch_weights(const Panel& next) {
    prefetcher_.start(step_.weight, next.slab, layout_.chunk(next.chunk),
                      kPoints * ceil_div(count_, kTileRows));
  }

  __attribute__((noinline)) void multiply(const Panel& panel, const float* weights) {
    const uint64_t used = layer_.used[panel.q * step_.pass.source_planes + panel.p];
    const int64_t depth = layout_.chunk(panel.chunk).size(), row_stride = layout_.depth;
    const int64_t weights_stride = odd_lines<float>(depth * kColumns);
    const float* const inputs = inputs_ + layout_.offset(panel.p, panel.chunk);
    visit_width<float>(layer_.columns(panel.slab), [&](auto vectors) OSLO_INLINE_LAMBDA {
      for (int point = 0; point < kPoints; ++point) {
        if (!(used >> point & 1)) continue;
        const float* left = inputs + point * layout_.stride;
        float* sums = sums_ + point * sums_stride_;
        for (int n = 0; n < count_; n += kTileRows) {
          Lines lines = prefetcher_.take();
          RegisterTile<float, vectors> tile;
          started_ >> point & 1 ? tile.read(sums) : tile.clear();
          // A large group's inputs lie beyond L2, so each tile fetches those of the next.
          const float* const next = left + kTileRows * row_stride;
          const auto input = [&](int r, int64_t k) OSLO_INLINE_LAMBDA {
            if (r == 0) __builtin_prefetch(next + k * kTileRows);
            return left[r * row_stride + k];
          };
          tile.multiply(input, weights + point * weights_stride, depth, lines);
          lines.fetch_all();
          tile.write(sums);
          left += kTileRows * row_stride;
          sums += kTileRows * kColumns;
        }
      }
    });
    started_ |= used;
  }

  // Follows the last panel of a slab.
  __attribute__((noinline)) void store_outputs(int q, int slab) {
    const int64_t stride = sums_stride_;
    for (int point = 0; point < kPoints; ++point) {
      if (!(started_ >> point & 1)) std::fill_n(sums_ + point * stride, stride, 0.f);
    }
    started_ = 0;
    visit_narrow(layer_.dtype, [&](auto element) {
      for (int column = 0; column < layer_.columns(slab); column += kStep) {
        const Epilogue<decltype(element)> finish(step_, targets_, slab * kColumns + column);
        for (int n = 0; n < count_; ++n) {
          const int64_t first = (q * most_ + n) * kSquarePixels;
          transform<PointsToOutputs>(PointReader{sums_ + n * kColumns + column, stride},
                                     [&](int x, int y, Floats value) OSLO_INLINE_LAMBDA {
                                       finish(first + y * kSquare + x, &value);
                                     });
        }
      }
    });
  }

 private:
  const Layer& layer_;
  const ConvStep& step_;
  const InputLayout layout_;
  const int most_;
  const int64_t sums_stride_;
  float *const packed_, *const sums_, *const inputs_;
  InputTransform transform_input_;
  Prefetcher prefetcher_;
  Targets targets_;
  int count_ = 0;
  uint64_t started_ = 0;  // the points whose sums hold something
};

}  // namespace

Squares winograd_conv(const ConvStep& step, Dtype dtype, const Squares& squares,
                      const Context& context) {
  const Pass& pass = step.pass;
  const int ins = step.weight.in_channels, slabs = ceil_div(step.out.channels, kColumns);
  const int pairs = pass.source_planes * pass.target_planes;
  const int64_t weight_count = int64_t{kPoints} * pairs * ins * slabs * kColumns;
  const int threads = context.threads;
  const bool resident =
      weight_count < most_resident() && squares.size() > size_t(kLargeGroup) * threads;
  const int wanted = !resident ? kLargeGroup : ins * pairs <= 64 ? kSmallGroup : kMediumGroup;
  const Schedule schedule(squares.size(), wanted, kTileRows, slabs, threads);
  const int most = schedule.largest_group();
  const int depth = round_up(ceil_div(ins, ceil_div(ins, most_depth())), kStep);
  Layer layer{step, dtype, slabs, InputLayout(ins, depth, most)};
  for (int pair = 0; pair < pairs; ++pair) {
    layer.used[pair] = points_in_use(pass, pair / pass.source_planes, pair % pass.source_planes);
  }
  const Buffers<float> weights(context, resident ? layer.panels() : threads, layer.panel_size());
  const Buffers<float> buffers(context, threads, Worker::buffer_size(layer, most));
  std::vector<uint8_t> wild(squares.size());

#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num(), per_slab = layer.panels() / slabs;
    Worker worker(layer, most, buffers[thread]);
    if (resident) {
#pragma omp for
      for (int n = 0; n < layer.panels(); ++n) worker.transform_weights(layer.panel(n), weights[n]);
    }
    schedule.share_out([&](int64_t index, Range share) {
      const Range group = schedule.group(index);
      worker.transform_inputs(&squares[group.begin], group.size(),
                              share.begin == 0 ? &wild[group.begin] : nullptr);
      if (resident) worker.prefetch_rows(squares, schedule.group(index + 1), share.size());
      for (int n = share.begin * per_slab; n < share.end * per_slab; ++n) {
        const Panel panel = layer.panel(n);
        if (!resident) {
          worker.transform_weights(panel, weights[thread]);
          worker.prefetch_weights(layer.panel((n + 1) % layer.panels()));
        }
        worker.multiply(panel, weights[resident ? n : thread]);
        if ((n + 1) % layer.panels_in_slab() == 0) worker.store_outputs(panel.q, panel.slab);
      }
    });
  }

  Squares left;
  for (size_t n = 0; n < squares.size(); ++n) {
    if (wild[n]) left.push_back(squares[n]);
  }
  return left;
}

}  // namespace OSLO_ISA
}  // namespace oslo
