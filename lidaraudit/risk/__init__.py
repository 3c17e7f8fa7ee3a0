"""Forecasts the chance that a training run crashes, even when that chance is too small for a replay to show.

**What is estimated.** SPT builds each training batch at random: it takes some clouds, crops round a few centres, and
drops some nodes. The batch *fails* when a level is left with no edge, or when SPT 3 loses a link between levels. A
failure that raises is a *crash*, and the others are *silent*. For each split, we estimate the *rate*: the expected
number of crashes in an epoch. Running one random batch through the replay's engine is a *trial*.

1. **The calculated bound** is an upper bound on the failures per epoch, proved with no trial. Each possible centre gets
   a *crop bound*, on the chance that its crop loses all the edges of a level. A batch loses them only if all its crops
   do, so its bound is their product. One factor allows for the number of levels, and another for treating SPT's drops
   as independent, which they are not. The mean over centres and clouds gives the bound on an epoch. For SPT 3, it also
   counts the crops that lose a link, by being too small or by covering their whole cloud. For healthy clouds, the
   bound alone is far below the limit. Some chains allow no bound.
2. **Strata.** The possible batches are divided into groups that do not overlap: full batches, short last batches, and
   those in which a crop may cover its whole cloud. Each *stratum* has its own bound and trials. Their rates add.
3. **Plain trials or importance sampling.** A stratum with no useful bound gets *plain* trials, drawn as in training.
   The others get importance sampling. Clouds and centres are drawn in proportion to their crop bounds, and nodes are
   dropped on condition that the edges behind the bound are lost. Failures are then common. Each is weighted by its
   *likelihood ratio*, its chance in training over its chance in the trial, so the mean weight is an unbiased estimate.
   The engine decides whether a batch fails. A loose bound therefore costs work, and adds no bias.
4. **A pilot, then a fresh sample.** The pilot adds trials where they narrow the interval most, until the rate is
   roughly known. Stopping on the result biases it, so the estimate comes from a fresh sample whose size is fixed first.
   The pilot is kept as the estimate if it saw no crash or used up the work. While the verdict is undecided, more
   trials are added. The interval is not widened for that, so near the limit its 95% is approximate.
5. **The interval** is a 95% gamma interval for a sum of weighted counts. Its upper end allows for one more failure of
   the largest weight, so it is never 0. A stratum with no crash adds its calculated bound to the upper end instead,
   if that is lower.
6. **From an epoch to the run.** The rate gives the chance `p` of at least one crash in an epoch. When crashes are
   common, whole epochs are replayed too, and the narrower interval wins. Epochs are independent, so `n` of them crash
   with a chance of `1 - (1 - p) ** n`. Validation counts in every epoch, and the test once.
7. **The verdict** is `below` when the run's whole interval is at or under `--max-risk`, `above` when it is all over,
   and `undecided` otherwise.

*Work* is counted in nodes handled, never in seconds, so a forecast depends on the seed and `--effort` alone.

Read the modules in this order. docs/risk.md has the proofs.

    forecast             the whole run (6, 7)
    estimate             one split: the pilot and the fresh sample (4, 6)
    strata               plain trials, a stratum's sample, and the interval (2, 5)
    distributions        which clouds share a batch
    trials               runs trials on the engine, and counts their work
    thinning             the crop bound (1)
    cells, patches       one crop bound for many neighbouring centres (1)
    bound                from crop bounds to the bound on an epoch, and the choice of strata (1, 2)
    importance_sampling  draws clouds and centres, with their likelihood ratios (3)
    conditional_dropout  drops nodes on condition, with the likelihood ratio of that (3)
    centres              maps the dangerous centres, for the report and for `fix`. No estimate depends on it.
"""
