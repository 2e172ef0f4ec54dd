rule train:
    input:
        expand(RUN.training, run=PLAN.labels("evaluate_model")),


rule train_model:
    """Train a run, or continue from its newest checkpoint."""
    input:
        inputs("train_model"),
    output:
        RUN.training,
        RUN.curve,
    log:
        **logs("train_model", "{run}"),
    benchmark:
        layout.benchmark("train_model", "{run}")
    wildcard_constraints:
        run=any_label("train_model"),
    threads: threads("train_model")
    resources:
        **resources("train_model"),
    params:
        command=command("train_model"),
    shell:
        LOGGED_COMMAND


rule adopt_model:
    """Take the place of training for a run with `steps: 0`."""
    input:
        inputs("adopt_model"),
    output:
        RUN.training,
        RUN.curve,
    log:
        **logs("adopt_model", "{run}"),
    benchmark:
        layout.benchmark("adopt_model", "{run}")
    wildcard_constraints:
        run=any_label("adopt_model"),
    threads: threads("adopt_model")
    resources:
        **resources("adopt_model"),
    params:
        command=command("adopt_model"),
    shell:
        LOGGED_COMMAND
