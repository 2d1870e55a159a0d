# Every method on Office-31's six open-partial pairs, on frozen features: at its defaults and after an equal search.
# The published rows are the re-runs of Deng and Jia (2023), but for MLNet and LEAD, which are their authors' figures.
setting: open_partial
backbone: vit_base_patch14_dinov2
freeze: true
steps: 1000
grid:
  variant:
    Source only: {method: source_only}
    Source + contrastive: {method: source_contrastive}
    DANN: {method: dann}
    UAN: {method: uan}
    ETN: {method: etn}
    STA: {method: sta}
    DANCE: {method: dance}
    DANCE + contrastive: {method: dance_contrastive}
    OVANet: {method: ovanet}
    OVANet + negatives: {method: ovanet_negatives}
    UniOT: {method: uniot}
    MLNet: {method: mlnet}
    LEAD: {method: lead}
    CLIP zero-shot: {method: clip_zero_shot, backbone: clip_vit_b32}
    CLIP distillation: {method: clip_distillation, backbone: clip_vit_b32}
  pair: office31
search:
  trials: 30
  across: [pair]
  # Each method searches the settings that it has.
  space:
    [lr, tau, lambda1, lambda2, margin, negative_threshold, negative_weight, transport_weight, cluster_count,
     mixup_weight, consistency_weight, neighbor_weight, label_weight, target_lr_factor]
  # Only these methods train with ρ. In the others it is only the threshold, which a search fits.
  method_spaces: {dance: [rho], dance_contrastive: [rho]}
report:
  published: office31_benchmark
