// The router of a mixture of experts: each token's top-k experts and their weights. The correction
// bias and the groups are those of DeepSeek-V3 (arXiv:2412.19437).
#include <algorithm>
#include <cmath>

#include "ops/operations.h"

namespace tokenmill {
namespace {

enum class Scoring { softmax, sigmoid, sqrt_softplus };

// The indices of the `size` largest values offered so far, best first. Ties go to the earlier one.
class TopK {
 public:
  TopK(const float* values, int32_t* indices, int size)
      : values_(values), indices_(indices), size_(size) {}

  void offer(int first, int end) {
    for (int index = first; index < end; ++index) {
      const float value = values_[index];
      if (count_ == size_ && !(value > values_[indices_[size_ - 1]])) continue;
      int place = count_ < size_ ? count_++ : size_ - 1;
      for (; place > 0 && value > values_[indices_[place - 1]]; --place) {
        indices_[place] = indices_[place - 1];
      }
      indices_[place] = index;
    }
  }

 private:
  const float* values_;
  int32_t* indices_;
  int size_;
  int count_ = 0;
};

struct Router {
  Rows logits;
  IntegerRows expert_ids;
  Rows expert_weights;
  Scoring scoring;
  Vector bias;
  int groups;
  int top_groups;
  int group_top_k;
  bool normalizes;
  float epsilon;
  float scale;
  Vector expert_scales;
  Rows chosen;  // ids that replace the ranking; or absent

  int experts() const { return logits.width; }
  int group_size() const { return experts() / groups; }
  int top_k() const { return expert_ids.width; }

  // Routing is tiny beside the experts' products, so one thread routes all the tokens.
  void run(const Kernels& kernels, int rows) const {
    std::vector<float> scores(experts()), biased(bias.size()), group_scores(groups);
    std::vector<int32_t> best_groups(top_groups), best_of_group(group_top_k);
    for (int row = 0; row < rows; ++row) {
      score(kernels, logits[row], scores.data());
      if (chosen.data) {
        take_chosen(row);
        weigh(scores.data(), expert_ids[row], expert_weights[row]);
        continue;
      }
      const float* choices = bias.empty() ? scores.data() : biased.data();
      if (!bias.empty()) {
        kernels.combine(Combination::add, scores.data(), bias.data(), false, experts(),
                        biased.data());
      }
      if (groups > 1) {
        score_groups(choices, best_of_group, group_scores.data());
        TopK(group_scores.data(), best_groups.data(), top_groups).offer(0, groups);
        std::ranges::sort(best_groups);
      }
      TopK best(choices, expert_ids[row], top_k());
      for (int group : best_groups) best.offer(group * group_size(), (group + 1) * group_size());
      weigh(scores.data(), expert_ids[row], expert_weights[row]);
    }
  }

  void take_chosen(int row) const {
    for (int slot = 0; slot < top_k(); ++slot) {
      const float id = chosen[row][slot];
      require(id >= 0 && id < experts(), "the table of experts names one that does not exist");
      expert_ids[row][slot] = static_cast<int32_t>(id);
    }
  }

  // A NaN among the logits makes every score NaN, so that it reaches the model's result.
  void score(const Kernels& kernels, const float* row, float* scores) const {
    const float peak = kernels.peak(row, experts());
    if (std::isnan(peak)) {
      std::fill_n(scores, experts(), peak);
    } else if (scoring == Scoring::sigmoid) {
      kernels.activate(Activation::sigmoid, row, experts(), 1, 1, scores);
    } else if (scoring == Scoring::sqrt_softplus) {
      kernels.activate(Activation::softplus, row, experts(), 1, 1, scores);
      for (float& score : std::span(scores, experts())) score = std::sqrt(score);
    } else {
      const double total = kernels.exponentiate(row, experts(), peak, 1, scores);
      kernels.activate(Activation::identity, scores, experts(), float(1 / total), 1, scores);
    }
  }

  void score_groups(const float* choices, std::vector<int32_t>& best, float* group_scores) const {
    for (int group = 0; group < groups; ++group) {
      TopK(choices, best.data(), group_top_k)
          .offer(group * group_size(), (group + 1) * group_size());
      group_scores[group] = 0;
      for (int expert : best) group_scores[group] += choices[expert];
    }
  }

  void weigh(const float* scores, const int32_t* ids, float* weights) const {
    float total = 0;
    for (int slot = 0; slot < top_k(); ++slot) total += scores[ids[slot]];
    const float divisor = normalizes ? total + epsilon : 1;
    for (int slot = 0; slot < top_k(); ++slot) {
      weights[slot] = scores[ids[slot]] / divisor * scale;
      if (!expert_scales.empty()) weights[slot] *= expert_scales[ids[slot]];
    }
  }
};

Instruction load_router(InstructionReader& in) {
  Router op{};
  op.logits = in.value("logits");
  op.expert_ids = in.integer_value("out");
  op.expert_weights = in.value("expert_weights", op.top_k());
  op.scoring = in.fields.choice<Scoring>("scoring", {"softmax", "sigmoid", "sqrt_softplus"});
  op.bias = in.optional_vector("bias");
  op.groups = in.fields.integer("groups", 1, op.experts());
  op.top_groups = in.fields.integer("top_groups", 1, op.groups);
  op.group_top_k = in.fields.integer("group_top_k", 1, op.group_size());
  op.normalizes = in.fields.flag("normalizes");
  op.scale = in.fields.number("scale");
  op.epsilon = in.fields.number("epsilon");
  op.expert_scales = in.optional_vector("expert_scales");
  op.chosen = in.optional_value("chosen", op.top_k());
  require(op.expert_scales.empty() || op.expert_scales.size() == size_t(op.experts()),
          "each expert needs a scale");
  require(op.bias.empty() || op.bias.size() == size_t(op.experts()), "each expert needs a bias");
  require(op.experts() % op.groups == 0, op.experts(), " experts do not make ", op.groups,
          " groups");
  require(op.top_k() <= op.top_groups * op.group_size(), op.top_k(), " of ",
          op.top_groups * op.group_size(), " eligible experts cannot be chosen");
  return [op, rows = in.rows, &kernels = in.device.kernels](const Batch& batch) {
    op.run(kernels, batch.count(rows));
  };
}

}  // namespace

const Operations kRouterOperations = {{"router", load_router}};

}  // namespace tokenmill
