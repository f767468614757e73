"""Statistical disclosure control: the tests that a cell or a statistic passes before publication.

A *contributor* is a row, and also each unit of a column that `cluster` or `panel` names. A row with
a frequency count is that many contributors. Every rule must hold for each kind of contributor.

- Threshold rule: there are at least `MIN_CONTRIBUTORS` contributors.
- Dominance (p%) rule: a total, less its two largest contributions, is at least `DOMINANCE_RATIO`
  times the largest.
- Homogeneity rule: the outcome is not constant within a cell.

A *cell* is a set of rows, such as a level or a bin, and its contributors are counted. A regression
statistic Σ aᵢyᵢ has a nonzero loading aᵢ on nearly every row, so it must also reach a minimum
*effective count* 1 / Σ share², where a contributor's share is its part of Σ aᵢ². That is k for k
equal shares. The sum and the difference of two statistics have the loadings a + b and a - b.

`rules` has the thresholds, and `groupings` the partitions of the rows. `cells` and `statistics`
apply the rules, the latter to summaries from `loadings`. `determined_groups` finds the cells that
several columns define together. `approval` selects what one fit may publish, and `errors` explains
why it may publish nothing.
"""
