# Pipeline F: the patch affinities of PatchPerPix, 729 for each voxel. It needs a GPU, and half a
# gigabyte for each prefetched batch. The steps and the interval of snapshots are ours.
volumes:
  - {name: upper, role: train, image: "data/fib25/training_sample2.h5:raw", labels: "data/fib25/training_sample2.h5:labels", box: "0:160,:,:"}
  - {name: lower, role: validation, image: "data/fib25/training_sample2.h5:raw", labels: "data/fib25/training_sample2.h5:labels", box: "160:250,:,:"}
runs:
  patches:
    task: affinity
    steps: 200000
    batch_size: 1
    model:
      features: 20
      growth: 3
      pools: [2, 2, 2]
      upsampling: resize
      fov: [140, 140, 140]
      neighborhood: {shape: [9, 9, 9], stride: 1}
    sampling: {pad: unlimited, pad_mode: constant}
    augment:
      elastic: {spacing: 20, jitter: 1, rotation: [-45, 45], subsample: 4}
      intensity: {scale: [0.9, 1.1], shift: [-0.1, 0.1]}
    loss: {name: bce, grow_boundary: 1, grow_in_plane: false, balance: none}
    optimizer: {learning_rate: 1.0e-4, beta1: 0.95, clip_global_norm: 0, precision: mixed_float16}
    schedule: {decay: none, warmup_steps: 0}
    backend: {loaders: 16, prefetch: 40}
    records: {checkpoint_steps: 20000, keep_recent: null, snapshot_steps: 20000, pipeline_steps: 500}
