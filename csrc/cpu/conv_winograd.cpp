// The Winograd convolution, for 3 x 3 windows in float32, bfloat16 and float16. For a group of
// patches it transforms the inputs; then for each slab of output channels it runs 36 matrix
// products (patches x inputs) (inputs x slab), transforms them back and stores.
//
// Transformed weights are four times the weight's size. A layer with many patches transforms them
// all first. One with few has each thread transform a chunk just before it uses it, inside L2.
#include "cpu/conv_epilogue.h"
#include "cpu/conv_prefetch.h"
#include "cpu/conv_weights.h"
#include "cpu/conv_winograd_transforms.h"

namespace oslo {
inline namespace OSLO_ISA {
namespace {

constexpr int kColumns = kSlab<float>, kStep = kLanes<float>;

// The weights of one slab for one chunk of inputs, as (points, ins, kColumns).
void transform_weights(const ConvStep& step, int q, int p, int slab, Range ins, float* points,
                       float* packed) {
  const int64_t size = ins.size() * kColumns, stride = point_stride(size);
  pack_weights(step.weight, slab, ins, packed);
  const float* taps[kWindow];
  for (int place = 0; place < kWindow; ++place) {
    const int tap = step.pass.tap(q, p, place);
    taps[place] = tap < 0 ? nullptr : packed + tap * size;
  }
  for (int64_t at = 0; at < size; at += kStep) {
    float* to = points + at;
    transform<TapsToPoints>(
        [&](int y, int x)
            OSLO_INLINE_LAMBDA { return taps[3 * y + x] ? load(taps[3 * y + x] + at) : Floats{}; },
        [&](int, int, Floats value) OSLO_INLINE_LAMBDA {
          store(to, value);
          to += stride;
          hide_from_optimiser(to);
        });
  }
}

// One thread's buffers and work.
class Worker {
 public:
  Worker(const ConvStep& step, Dtype dtype, const InputLayout& layout, int most, float* buffer)
      : step_(step),
        dtype_(dtype),
        layout_(layout),
        sums_stride_(point_stride(most * kColumns)),
        sums_(buffer),
        inputs_(buffer + kPoints * sums_stride_),
        transform_input_(step.pass, step.x, dtype, layout),
        prefetcher(step.pass, dtype, step.x, step.out, step.residual) {}

  static int64_t buffer_size(const Pass& pass, const InputLayout& layout, int most) {
    return kPoints * point_stride(most * kColumns) + layout.offset(pass.source_planes, 0);
  }

  void transform_inputs(const Patch* patches, int count, uint8_t* wild) {
    count_ = count;
    for (int n = 0; n < round_up(count, kTileRows); ++n) {
      const bool tame = transform_input_(patches[std::min(n, count - 1)], inputs_, n);
      if (!tame && wild && n < count) wild[n] = true;
    }
  }

  // Adds one chunk's products at the points in `used`.
  __attribute__((noinline)) void multiply(int p, int chunk, const float* weights, int columns,
                                          uint64_t used) {
    const int64_t depth = layout_.chunk(chunk).size(), row_stride = layout_.depth;
    const int64_t weights_stride = point_stride(depth * kColumns);
    visit_width<float>(columns, [&](auto vectors) OSLO_INLINE_LAMBDA {
      for (int point = 0; point < kPoints; ++point) {
        if (!(used >> point & 1)) continue;
        const float* left = inputs_ + layout_.offset(p, chunk) + point * layout_.stride;
        float* sums = sums_ + point * sums_stride_;
        for (int n = 0; n < count_; n += kTileRows) {
          RegisterTile<float, vectors> tile;
          tile.clear();
          prefetcher.step();
          tile.multiply([&](int r, int64_t k) { return left[r * row_stride + k]; },
                        weights + point * weights_stride, depth);
          started_ >> point & 1 ? tile.add_to(sums) : tile.write(sums);
          left += kTileRows * row_stride;
          sums += kTileRows * kColumns;
        }
      }
    });
    started_ |= used;
  }

  __attribute__((noinline)) void store_outputs(const Patch* patches, int q, int channel,
                                               int columns) {
    for (int point = 0; point < kPoints; ++point) {
      if (!(started_ >> point & 1)) std::fill_n(sums_ + point * sums_stride_, sums_stride_, 0.f);
    }
    started_ = 0;
    visit_narrow(dtype_, [&](auto element) {
      const int64_t stride = sums_stride_;
      for (int column = 0; column < columns; column += kStep) {
        const Epilogue<decltype(element)> finish(step_, channel + column);
        for (int n = 0; n < count_; ++n) {
          const float* from = sums_ + n * kColumns + column;
          const int32_t* const targets = patches[n].targets(step_.pass, q);
          const int sample = patches[n].sample;
          // Points are read in memory's order, so both y and x stand swapped here.
          transform<PointsToOutputs>(
              [&](int, int) OSLO_INLINE_LAMBDA {
                const Floats value = load(from);
                from += stride;
                hide_from_optimiser(from);
                return value;
              },
              [&](int x, int y, Floats value)
                  OSLO_INLINE_LAMBDA { finish(sample, targets[y * kTileWidth + x], value); });
        }
      }
    });
  }

 private:
  const ConvStep& step_;
  const Dtype dtype_;
  const InputLayout layout_;
  const int64_t sums_stride_;
  float *const sums_, *const inputs_;
  InputTransform transform_input_;
  int count_ = 0;
  uint64_t started_ = 0;  // the points whose sums hold something

 public:
  Prefetcher prefetcher;
};

}  // namespace

Patches winograd_conv(const ConvStep& step, Dtype dtype, const Patches& patches,
                      const Context& context) {
  const Pass& pass = step.pass;
  const int ins = step.weight.in_channels, outs = step.weight.out_channels;
  const int slabs = ceil_div(outs, kColumns), pairs = pass.source_planes * pass.target_planes;
  const int64_t weight_bytes = int64_t{kPoints} * pairs * ins * slabs * kColumns * sizeof(float);
  const int threads = useful_threads(context, double(patches.size()) * weight_bytes / 4);
  const bool resident = weight_bytes < 4 << 20;
  const Schedule schedule(patches.size(), (resident ? 24 : 96), kTileRows, slabs, threads);
  const int most = schedule.largest_group();
  const InputLayout layout(ins, std::min(round_up(ins, kStep), 64), most);

  // A piece is the weights that one call of `multiply` takes.
  const int pieces_in_slab = pass.source_planes * layout.chunks;
  const int pieces = pass.target_planes * slabs * pieces_in_slab;
  const Buffers<float> weights(context, resident ? pieces : threads,
                               kPoints * point_stride(layout.depth * kColumns));
  const int packed_size = step.weight.taps * layout.depth * kColumns;
  const Buffers<float> buffers(context, threads,
                               packed_size + Worker::buffer_size(pass, layout, most));
  uint64_t used[kMaxPlanePairs];
  int64_t products = 0;
  for (int pair = 0; pair < pairs; ++pair) {
    used[pair] = points_in_use(pass, pair / pass.source_planes, pair % pass.source_planes);
    products += __builtin_popcountll(used[pair]) * layout.chunks;
  }
  std::vector<uint8_t> wild(patches.size());
  const bool prefetch = resident;

#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    const auto prepare = [&](int piece, float* to) {
      const int slab = piece / pieces_in_slab, within = piece % pieces_in_slab;
      transform_weights(step, slab / slabs, within / layout.chunks, slab % slabs,
                        layout.chunk(within % layout.chunks), to, buffers[thread]);
      return to;
    };
    if (resident) {
#pragma omp for
      for (int piece = 0; piece < pieces; ++piece) prepare(piece, weights[piece]);
    }
    Worker worker(step, dtype, layout, most, buffers[thread] + packed_size);
    schedule.share_out([&](int64_t index, Range share) {
      const Range group = schedule.group(index);
      const Patch* const first = &patches[group.begin];
      worker.transform_inputs(first, group.size(), share.begin == 0 ? &wild[group.begin] : nullptr);
      if (prefetch) {
        worker.prefetcher.start(patches, schedule.group(index + 1),
                                products * share.size() * ceil_div(group.size(), kTileRows));
      }
      for (int q = 0; q < pass.target_planes; ++q) {
        for (int slab = share.begin; slab < share.end; ++slab) {
          const int columns = std::min(kColumns, outs - slab * kColumns);
          for (int within = 0; within < pieces_in_slab; ++within) {
            const int piece = (q * slabs + slab) * pieces_in_slab + within;
            const int p = within / layout.chunks;
            worker.multiply(p, within % layout.chunks,
                            resident ? weights[piece] : prepare(piece, weights[thread]), columns,
                            used[q * pass.source_planes + p]);
          }
          worker.store_outputs(first, q, slab * kColumns, columns);
        }
      }
    });
  }

  Patches left;
  for (size_t n = 0; n < patches.size(); ++n) {
    if (wild[n]) left.push_back(patches[n]);
  }
  return left;
}

}  // namespace OSLO_ISA
}  // namespace oslo
