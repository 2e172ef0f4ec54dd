rule evaluate:
    input:
        expand(RUN.evaluation, run=PLAN.labels("evaluate_model")),


rule evaluate_model:
    """Choose the best checkpoint on validation, save it as the model, and test it."""
    input:
        inputs("evaluate_model"),
    output:
        directory(RUN.model),
        RUN.evaluation,
        RUN.pictures,
    log:
        **logs("evaluate_model", "{run}"),
    benchmark:
        layout.benchmark("evaluate_model", "{run}")
    threads: threads("evaluate_model")
    resources:
        **resources("evaluate_model"),
    params:
        command=command("evaluate_model"),
    shell:
        LOGGED_COMMAND
