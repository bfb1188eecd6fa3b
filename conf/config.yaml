# Later entries win. Every setting and its default is in the schema: docs/settings.md lists them.
defaults:
  - schema
  - _self_
  - trainer: tracerl
  - reward: auto
  - dataset: mbpp
  - optional dataset@eval.dataset: null
  - environment: none
  - model: sdar
  - site_settings
  - launcher: null
  - experiment: null
  - override hydra/launcher: rlx
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  # The run directory is the only record, so Hydra writes none of its own.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${rlx.sweep_dir:${runs_dir},${now:%Y%m%d-%H%M%S-%f}}
  callbacks:
    rlx: {_target_: rlx.cli.hydra_guard.Guard}
  job:
    name: rlx
  help:
    app_name: rlx
    template: |
      Launch a run, or with -m a sweep:

        python launch.py [-m] KEY=VALUE ...        (installed: rlx launch)

        python launch.py experiment=quickstart
        python launch.py -m model=sdar,trado dataset=mbpp launcher.dry_run=true

      == Choices ==
      $APP_CONFIG_GROUPS
      == Settings ==
      Change any of these with KEY=VALUE, such as rollout.tasks=64. --hydra-help has Hydra's flags.

      $CONFIG
