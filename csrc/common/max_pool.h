// Max pooling over the windows of a depthwise pass, whose plan has no means. Absent sources are
// left out.
//
// `winners` holds, for each result, the row that it came from, or -1. The adjoint follows the
// depthwise adjoint's tables: a row sums those of its sources at which it was the winner.
#pragma once

#include "common/depthwise.h"
#include "common/pooling.h"

namespace oslo {

struct MaxPoolArgs {
  Dtype dtype;
  Rows x, out;
  Rows winners;  // int32, shaped as the pooled signal. Pooling may go without.
  DepthwisePass pass;
  bool adjoint;
  Seams seams;
};

inline MaxPoolArgs max_pool_args(Tensor x, Tensor out, std::optional<Tensor> winners, int size,
                                 DepthwiseTables tables, std::optional<SeamTables> seams) {
  MaxPoolArgs args{x.dtype, rows_of(x, x.dtype), rows_of(out, x.dtype), {}, {}, seams.has_value(),
                   {}};
  args.pass = depthwise_pass_of(tables, size, args.x, args.out);
  require(size > 0 && args.pass.means.count == 0, "max pooling cannot follow this plan");
  if (seams) args.seams = seams_of(*seams);
  const Tensor& pooled = seams ? x : out;
  require(
      winners ? winners->has_shape({pooled.shape[0], pooled.shape[1], pooled.shape[2]}) : !seams,
      "the winners do not match the pooled signal");
  if (winners) args.winners = rows_of(*winners, Dtype::int32);
  return args;
}

}  // namespace oslo
