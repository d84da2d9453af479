"""What both twins share of moving a run: the file, the pairing of parameters, and the checks.

A file keeps each array as its writer had it, and says what the axes mean. The reader pairs the
parameters by name (`pairing`), finds how their axes correspond (`relayout`), checks everything
(`transfer`), and only then reads tensors.

The format, version 2, is a safetensors file. Its tensors are named `<slot>/<parameter>`, and have
the writer's names, layout and dtypes. The last three have 1 for each input axis.

    weight            every parameter, frozen ones too
    momentum          for Muon: M = momentum M + (1 - momentum) G, Dion2's M, or int8 codes
    adam_mu, adam_nu  for AdamW, without bias correction
    master            where "master" is true
    normuon           NorMuon's mean square
    momentum_scale    for int8 momentum: B / 2, in the terms of docs/variants.md
    radius            for MuonH: the R of each neuron's matrix, or 0 before the first step

The metadata has three keys. The first is `muon_twins.crc32`, whose eight hexadecimal digits are
bytes 47 to 54 of the file, counted from 0. They are `zlib.crc32` of all other bytes, which finds
damage but not forgery. `muon_twins.version` is "2". `muon_twins.run` is a JSON object:

    framework      the writer: "jax" or "torch"
    step, skipped  the most steps that any parameter has taken, and the steps that were skipped
    names          the name map: a list of {"jax": [patterns], "torch": pattern, "axes": list/null}
    parameters     for each name, an object with these fields:

    shape          the global shape
    aliases        the other names of a tied parameter
    layer          "dense", "convolution", "transposed_convolution", "unknown", or "plain" for
                   tables, biases and gains
    inputs_first   true for Flax's order of axes, false for torch's and Equinox's
    layout         a dense layer's "inputs" and "outputs", as lists of axes; null if unknown
    rule           "muon", "adamw" or "frozen"
    matrices       the "inputs", "outputs", "split" (as sizes) and "interleave" for Muon; else null
    options        those that must agree; "ns_coefficients" has a row for each step, and a
                   scheduled option is "a schedule"
    master         whether it has master weights
    step           the steps that it has taken
    idle           optional: true if it had `requires_grad=False`, and is not frozen for good
    lr_scale       optional: a number, or nested lists of the parameter's rank that broadcast to it
    decay_scale    optional: the same for its decay; 0 if exempt, and null if its rule has no decay

A reader refuses a newer version, and ignores fields that it does not know. An option that either
side does not name has its default there, and one that the reader has never heard of is an error.

Version 1 has no checksum, and each of its masters rounds to its weight. To edit a file with the
safetensors library, write it back as version 1, without `muon_twins.crc32`.
"""
