"""`make bench`: runs suites of benchmarks beside other engines, and draws docs/results.md from them."""
