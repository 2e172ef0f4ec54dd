# Trains the starter for thick sections. `make starter` runs it.
volumes:
  - {name: upper, role: train, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "0:60,:,:"}
  - {name: middle, role: validation, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "60:80,:,:"}
  - {name: lower, role: test, image: "data/ac4/ac4.h5:raw", labels: "data/ac4/ac4.h5:labels", box: "80:100,:,:"}
runs:
  thick:
    task: affinity
    steps: 2000
    batch_size: 2
    sampling: {candidates: 1}
    augment:
      elastic: {spacing: [4, 40, 40], jitter: [0, 2, 2], rotation: [0, 90], scale: [0.7, 1.25], scale_in_plane: true, probability: 0.8}
      blur: {sigma: [0, 1.2, 1.2], probability: 0.15}
      intensity: {scale: [0.65, 1.4], shift: [-0.1, 0.1]}
      noise: {variance: 0.01, probability: 0.25}
      missing_sections: {prob_blank: 0.005, prob_fade: 0.01}
    segmentation: {flips: 4}
