# From your images to a released training set of new identities; see docs/training-set.md.
# On 3,000 images it takes about half an hour on one CPU core. With more images and a GPU, raise
# the identities, the deformer's resolution, width and steps, and the recognizer's size and steps.
# docs/settings.md lists what each recipe sets. A key of your own overrides it.
datasets:
  photos: {path: data/photos, hold_out: 0.2}
  # The judge is left out of the selection, so that its gate is an independent test.
  candidates: {generator: deformer, method: new_identities, recipe: small, guide: authentic}
  fresh: {gated: candidates}

generators:
  deformer: {method: deformer, train_on: photos, conditioned_on: authentic}

recognizers:
  authentic: {train_on: photos, recipe: small}
  fresh: {train_on: fresh, recipe: small}
  # Its weights are for non-commercial use. docs/inputs.md lists other judges.
  judge: {weights: edgeface-s}

benchmarks:
  test: {held_out_of: photos}

evaluation:
  judges: [judge]

release:
  candidates: {formats: [recordio]}
