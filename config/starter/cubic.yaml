# Trains the starter for cubic voxels. `make starter` runs it.
volumes:
  - {name: upper, role: train, image: "data/fib25/training_sample2.h5:raw", labels: "data/fib25/training_sample2.h5:labels", box: "0:160,:,:"}
  - {name: lower, role: validation, image: "data/fib25/training_sample2.h5:raw", labels: "data/fib25/training_sample2.h5:labels", box: "160:250,:,:"}
runs:
  cubic:
    task: affinity
    steps: 4500
    batch_size: 2
    sampling: {candidates: 1}
    augment:
      elastic: {rotation: [0, 90], scale: [0.75, 1.33], probability: 0.5}
      blur: {sigma: 0.8, probability: 0.15}
      intensity: {scale: [0.6, 1.5], shift: [-0.12, 0.12]}
      noise: {variance: 0.006, probability: 0.25}
    segmentation: {flips: 4}
