# An FFN and an affinity network on the thick sections of AC4, compared on whole neurons and sized
# for two CPU cores. docs/credits.md says where to get the volume.
volumes:
  - {name: upper, role: train, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "0:60,:,:"}
  - {name: middle, role: validation, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "60:80,:,:"}
  - {name: lower, role: test, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "80:100,:,:"}
runs:
  flood:
    task: ffn
    steps: 7000
    batch_size: 6
    model: {network: multiscale, fov: [3, 49, 49], deltas: [1, 12, 12]}
    sampling: {policy: max_pred_moves, max_passes: 4, move_threshold: 0.8}
    optimizer: {learning_rate: 1.0e-3, average_decay: 0.998}
    records: {keep_recent: 1}
    segmentation: {evaluate: true, split_bias: false, move_threshold: 0.87}
  affinities:
    task: affinity
    steps: 1000
    batch_size: 2
    model:
      features: 8
      growth: 2
      pools: [[1, 2, 2], [1, 2, 2], [1, 2, 2]]
      kernels: [[1, 3, 3], [1, 3, 3], [3, 3, 3], [3, 3, 3]]
      padding: same
      fov: [8, 112, 112]
      norm: batch
    augment:
      elastic: {spacing: [4, 40, 40], jitter: [0, 2, 2], rotation: [0, 90], prob_slip: 0.05, prob_shift: 0.05, max_misalign: 5}
      intensity: {per_section: true}
      missing_sections: {prob_blank: 0.01, prob_fade: 0.01}
    loss: {name: bce}
    optimizer: {learning_rate: 3.0e-3}
    segmentation: {tile: [20, 256, 256], context: [4, 32, 32]}
evaluation: {checkpoints: 1}
