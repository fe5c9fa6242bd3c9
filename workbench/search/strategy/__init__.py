"""Search strategies, which choose the configuration that gets the next trial.

A strategy is an Optuna sampler, and `proposals.Proposer` runs any of them. To add one:

- If it needs only the knobs and past times, subclass `optuna.samplers.BaseSampler` and pass it to `wb.tune`
  as `sampler`. Nothing here changes.
- If it needs the cost model, put it beside `sampler.GuidedSampler`, the default and the example to follow,
  and construct it in `loop.Search`, which has the `CandidatePool`. To let users choose it, add a field to
  `loop.Options`, and a keyword to `tune` and `replay`. It may read the pool, and call `visit`, which lowers
  and predicts a configuration without a trial. Only the proposer and the loop call `start` and `finish`.
  Ctrl-C does not interrupt it, so it should poll `Search._is_late`, as the default does.

The default's parts call each other in this order: sampler, model_search, surrogate, gaussian_process.
"""
