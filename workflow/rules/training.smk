rule train:
    input:
        expand(RUN.training, run=PLAN.labels("train_model")),


rule train_model:
    """Train a run. Its checkpoints are not declared, so that Snakemake never deletes them."""
    input:
        inputs("train_model"),
        ancient(RUN.held_out),
    output:
        RUN.training,
        RUN.curve,
    log:
        **logs("train_model", "{run}"),
    benchmark:
        layout.benchmark("train_model", "{run}")
    threads: threads("train_model")
    resources:
        **resources("train_model"),
    params:
        settings=settings("train_model"),
        command=command("train_model"),
    shell:
        "{params.command} 2>&1 | tee {log.text:q}"
