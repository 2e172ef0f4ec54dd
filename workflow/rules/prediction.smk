rule predict:
    input:
        PREDICTIONS,


rule predict_volume:
    """Apply a mask model to a volume, tile by tile."""
    input:
        inputs("predict_volume"),
    output:
        directory(layout.prediction("{prediction}")),
    log:
        **logs("predict_volume", "{prediction}"),
    benchmark:
        layout.benchmark("predict_volume", "{prediction}")
    threads: threads("predict_volume")
    resources:
        **resources("predict_volume"),
    params:
        command=command("predict_volume"),
    shell:
        LOGGED_COMMAND
