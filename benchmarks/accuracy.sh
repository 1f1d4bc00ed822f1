#!/usr/bin/env bash
# Run the `ckb benchmark` commands behind the accuracies in docs/paper.md.
#
# Usage: benchmarks/accuracy.sh PART DATA [OUTPUT]
#
# DATA holds office31-features/{resnet50,dinov2-small}/, digits/, wine/, office10/, pacs/ and
# solar_cells/. Each part resumes if it is run again.
set -euo pipefail

part=$1
data=$2
output=${3:-runs/results}
here=$(dirname "$0")

# Benchmark on Office-31's features from the backbone that the first argument names.
on_office31_features() {
  local backbone=$1
  shift
  ckb benchmark --config benchmark/office31 --config features \
    --data.root "$data/office31-features/$backbone" "$@"
}

# Benchmark from red wine to white and back, with no source rows held out.
on_wines() {
  local red=$data/wine/winequality-red.csv
  local white=$data/wine/winequality-white.csv
  ckb benchmark --data.val_fraction 0 --config regression --data.label_column quality \
    --output "$output/wine" --tasks "$red:$white" "$white:$red" "$@"
}

# Benchmark a small backbone that learns, with the paper's rates, for as long as a CPU can afford.
with_learning_backbone() {
  ckb benchmark --model.backbone mobilenetv3_small_100.lamb_in1k --data.image_size 96 \
    --data.batch_size 40 --data.val_fraction 0 --data.steps_per_epoch 200 --trainer.max_steps 200 \
    --data.num_workers 0 "$@"
}

case $part in
  office10) # All twelve tasks, on the paper's ResNet-50 with its weights frozen.
    ckb benchmark --config benchmark/office10 --config frozen --data.root "$data/office10" \
      --model.backbone resnet50.tv_in1k --data.image_size 224 --output "$output/office10" \
      --methods source_only entropy ckb ckb_mmd mcc
    ;;
  learning) # What each term adds, on Office-Caltech10's hardest tasks and on other images.
    methods=(source_only target_statistics entropy ckb ckb_mmd mcc recommended
      "$here/methods/ckb_on_can.yaml")
    office10=(--data.benchmark office10 --data.root "$data/office10" --baseline entropy
      --tasks dslr:caltech webcam:caltech amazon:caltech amazon:webcam
      --output "$output/learning_office10")
    with_learning_backbone "${office10[@]}" --seeds 0 --methods "${methods[@]}"
    with_learning_backbone "${office10[@]}" --seeds 1 2 --methods entropy ckb ckb_mmd
    with_learning_backbone --output "$output/learning_other" --baseline entropy --seeds 0 \
      --tasks "$data/pacs/photo:$data/pacs/sketch" "$data/pacs/art_painting:$data/pacs/cartoon" \
      "$data/solar_cells/mono:$data/solar_cells/poly" --methods "${methods[@]}"
    ;;
  resnet50) # The paper's methods and their rivals, on ResNet-50's features.
    on_office31_features resnet50 --output "$output/resnet50" \
      --methods source_only entropy ckb ckb_mmd bures kernel_bures mmd classwise_mmd classwise_ot \
      coral dann cdan mcc can symnets rsda rsda_dann "$here"/methods/*.yaml
    ;;
  digits) # MNIST and USPS, with networks that learn from scratch.
    ckb benchmark --config benchmark/digits --data.root "$data/digits" --output "$output/digits" \
      --methods source_only ckb ckb_mmd
    ;;
  wine) # Regression, beside baselines that need no network.
    on_wines --methods source_only
    on_wines --methods ckb --lambdas 0 1
    python "$here/wine_baselines.py" "$data/wine"
    ;;
  choice) # A grid of λ and ε, to see how well they can be chosen without target labels.
    on_office31_features dinov2-small --output "$output/choice" --tasks a:w d:a w:a \
      --methods ckb --seeds 0 --lambdas 0.1 1 30 --epsilons 0.0001 0.01 1
    ;;
  *)
    echo "PART is one of: office10 learning resnet50 digits wine choice" >&2
    exit 2
    ;;
esac
