rule predict:
    input:
        PREDICTIONS,


rule predict_volume:
    """Apply a mask model to a volume. Finished tiles lie outside the output, and outlast a kill."""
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
        settings=settings("predict_volume"),
        command=command("predict_volume"),
    shell:
        "{params.command} 2>&1 | tee {log.text:q}"
