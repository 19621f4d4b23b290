"""`make bench`: runs suites of benchmarks beside other engines, and refills the tables of docs/results.md."""
