"""Plain transcriptions of the methods: the tests' independent answers, and the benchmarks' baselines."""
