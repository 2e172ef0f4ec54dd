# Variants of the network. The example has no membrane map, so its image stands in for one.
volumes:
  - {name: a, role: train, image: "results/example/train.h5:raw", labels: "results/example/train.h5:labels", voxel_size: 10, membrane: "results/example/train.h5:raw"}
  - {name: b, role: validation, image: "results/example/validation.h5:raw", labels: "results/example/validation.h5:labels", voxel_size: 10, membrane: "results/example/validation.h5:raw"}
partitions: {min_size: 1000}
runs:
  instance_norm:
    steps: 500
    model: {network: multiscale, fov: 17, norm: instance}
    optimizer: {clip_value: 0.7, clip_global_norm: 0}
  membrane:
    steps: 500
    model: {network: multiscale, fov: 17, membrane: true}
    optimizer: {clip_norm: 5, clip_global_norm: 0}
  own_network: # my_networks.py has to be installed, or in the working directory
    steps: 500
    model: {network: "my_networks:valid_stack", arguments: {layers: 3}, fov: 21, output_fov: 15}
