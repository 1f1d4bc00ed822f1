#!/usr/bin/env bash
# The commands behind docs/paper.md and docs/results.md. Each part resumes if it is run again.
# Usage: benchmarks/accuracy.sh PART DATA [OUTPUT]
# DATA holds office31/, office31-features/{resnet50,dinov2-small}/, digits/ and wine/.
set -euo pipefail
part=$1 data=$2 out=${3:-runs/results}
here=$(dirname "$0") features=$data/office31-features

office() { ckb benchmark --config benchmark/office31 --config features --data.root "$features/$1" "${@:2}"; }
whole_source() { ckb benchmark --data.val_fraction 0 "$@"; }

case $part in
  resnet50)
    office resnet50 --output "$out/resnet50" --methods source_only entropy ckb ckb_mmd bures \
      kernel_bures mmd classwise_mmd classwise_ot coral dann cdan mcc can symnets rsda rsda_dann \
      "$here"/methods/*.yaml ;;
  digits)
    ckb benchmark --config benchmark/digits --data.root "$data/digits" --output "$out/digits" \
      --methods source_only ckb ckb_mmd recommended ;;
  quickstart)
    ckb benchmark --config quickstart --model.augmentation strong --output "$out/quickstart" \
      --methods source_only ckb_mmd recommended ;;
  wine)
    w=$data/wine/winequality
    wine=(--config regression --data.label_column quality --output "$out/wine"
      --tasks "$w-red.csv:$w-white.csv" "$w-white.csv:$w-red.csv")
    whole_source "${wine[@]}" --methods source_only
    whole_source "${wine[@]}" --methods ckb --lambdas 0 1
    python "$here/wine_baselines.py" "$data/wine" ;;
  choice)
    office dinov2-small --output "$out/choice" --tasks a:w d:a w:a --methods ckb --seeds 0 \
      --lambdas 0.1 1 30 --epsilons 0.0001 0.01 1 ;;
  *) echo "PART is one of: resnet50 digits quickstart wine choice" >&2; exit 2 ;;
esac
