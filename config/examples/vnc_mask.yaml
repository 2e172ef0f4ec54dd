# Tissue classes in the fly's ventral nerve cord, sized for two CPU cores: 0 inside, 1 membrane, 2
# glia, 3 mitochondria, 4 synapse. docs/credits.md says where to get the volume.
volumes:
  - {name: upper, role: train, image: "data/vnc/stack1.h5:raw", labels: "data/vnc/stack1.h5:labels", box: "0:16,:,:"}
  - {name: lower, role: validation, image: "data/vnc/stack1.h5:raw", labels: "data/vnc/stack1.h5:labels", box: "16:20,:,:"}
  - {name: last_sections, role: predict, image: "data/vnc/stack1.h5:raw", box: "16:20,:,:"}

runs:
  tissue:
    task: mask
    steps: 3500
    batch_size: 4
    workers: 2
    model:
      network: unet_2d
      num_classes: 5
      fov: [1, 128, 128]
      encoder: [[8, 8], [16, 16], [32, 32], [48, 48], [64, 64]]
      norm: batch
    # Balanced centres make mitochondria and synapses look commoner than they are.
    loss: {class_weights: [1, 1.3, 1, 0.15, 0.4]}
    augment: {rotation: true}
    optimizer: {learning_rate: 4.0e-3}
    records: {checkpoint_seconds: 0, checkpoint_steps: 500, keep_recent: 3}
