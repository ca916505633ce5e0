hyperacc:
  # tune: train
  # tune: The plan is 2.82x (2.77-2.91) as fast as stock, confirmed in fresh processes.
  # tune: default set: no gain, 0.99x (0.97-1.00)
  # tune: rope: slower, 0.69x (0.68-0.71)
  # tune: dataloader_workers=4: no gain, 1.00x (0.98-1.02)
  # tune: dropout: suggested, 1.19x (1.16-1.22): add `dropout: on`
  version: 1
  all: off  # tune: whatever is not named here is off
  lightning: auto  # tune: only attaches to it
  accelerate: auto  # tune: only attaches to it
  dataloader: auto  # tune: 2.03x (1.96-2.14)
  dataloader_workers: 2  # tune: as measured
  malloc: auto  # tune: 1.38x (1.36-1.40)
