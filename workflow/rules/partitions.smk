rule partitions:
    input:
        expand(layout.partitions("{partition}"), partition=PLAN.labels("compute_partitions")),


rule compute_partitions:
    """Class each voxel by how much of its surroundings its object fills."""
    input:
        inputs("compute_partitions"),
    output:
        layout.partitions("{partition}"),
    log:
        **logs("compute_partitions", "{partition}"),
    benchmark:
        layout.benchmark("compute_partitions", "{partition}")
    threads: threads("compute_partitions")
    resources:
        **resources("compute_partitions"),
    params:
        command=command("compute_partitions"),
    shell:
        LOGGED_COMMAND
