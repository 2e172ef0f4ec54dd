rule coordinates:
    input:
        expand(layout.manifest("{geometry}"), geometry=PLAN.labels("build_coordinates")),


rule build_coordinates:
    """Draw balanced training centres with MPI. The shards lie beside the manifest."""
    input:
        inputs("build_coordinates"),
    output:
        layout.manifest("{geometry}"),
    log:
        **logs("build_coordinates", "{geometry}"),
    benchmark:
        layout.benchmark("build_coordinates", "{geometry}")
    threads: threads("build_coordinates")
    resources:
        **resources("build_coordinates"),
    params:
        command=command("build_coordinates"),
    shell:
        LOGGED_COMMAND


rule choose_held_out:
    """Draw the centres that a run is validated and tested on."""
    input:
        inputs("choose_held_out"),
    output:
        RUN.held_out,
    log:
        **logs("choose_held_out", "{run}"),
    benchmark:
        layout.benchmark("choose_held_out", "{run}")
    threads: threads("choose_held_out")
    resources:
        **resources("choose_held_out"),
    params:
        command=command("choose_held_out"),
    shell:
        LOGGED_COMMAND
