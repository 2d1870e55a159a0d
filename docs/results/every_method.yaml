# The recipe office31_benchmark, scaled down to two CPU cores, and without the two contrastive methods.
setting: open_partial
backbone: vit_base_patch14_dinov2
freeze: true
steps: 300
seeds: 1
grid:
  variant:
    Source only: {method: source_only}
    DANN: {method: dann}
    UAN: {method: uan}
    ETN: {method: etn}
    STA: {method: sta}
    DANCE: {method: dance}
    OVANet: {method: ovanet}
    OVANet + negatives: {method: ovanet_negatives}
    UniOT: {method: uniot}
    MLNet: {method: mlnet}
    LEAD: {method: lead}
    CLIP zero-shot: {method: clip_zero_shot, backbone: clip_vit_b32}
    CLIP distillation: {method: clip_distillation, backbone: clip_vit_b32}
  pair: office31
search:
  trials: 8
  seeds: 1
  across: [pair]
  # Each method searches the settings that it has.
  space:
    [lr, tau, lambda2, margin, negative_threshold, negative_weight, transport_weight, cluster_count,
     mixup_weight, consistency_weight, neighbor_weight, label_weight, target_lr_factor]
  # Only DANCE trains with ρ. In the others it is only the threshold, which a search fits.
  method_spaces: {dance: [rho]}
report:
  published: office31_benchmark
