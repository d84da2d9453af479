"""What both twins share of moving a run: the file, the pairing of parameters, and the checks.

A file keeps each array as its writer had it, and says what the axes mean. The reader pairs the
parameters by name (`pairing`), finds how their axes correspond (`relayout`), checks everything
(`transfer`), and only then reads tensors. docs/interop.md specifies the format.
"""
