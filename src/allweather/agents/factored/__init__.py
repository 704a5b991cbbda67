"""World models that split their latent into what the policy needs and what it does not.

`belief`, `denoised`, `tia` and `ifactor` each hold one model. The other modules are what they
share: the networks, the schedule and the actor-critic of the first Dreamer (Hafner et al. 2020).
"""
