# Asynchronous training on three MPI ranks: one server, and two workers of which the second starts late.
volumes:
  - {name: a, role: train, image: "results/example/train.h5:raw", labels: "results/example/train.h5:labels", voxel_size: 10}
  - {name: b, role: validation, image: "results/example/validation.h5:raw", labels: "results/example/validation.h5:labels", voxel_size: 10}
partitions: {min_size: 1000}
runs:
  asynchronous:
    steps: 1500
    workers: 2
    model: {network: multiscale, fov: 17}
    sampling: {max_passes: 6}
    backend: {name: parameter_server, servers: 1, start_delay: 100, intra_threads: 1}
