# Written by `make generated`; do not edit.
$schema: https://json-schema.org/draft/2020-12/schema
$defs:
  BenchmarkSettings:
    additionalProperties: false
    description: 'Verification pairs: over a dataset''s images, in a `.bin`, of IJB''s templates, or among held-out identities.'
    properties:
      path:
        description: A directory, an archive, an image list, a RecordIO pack, Parquet files or a benchmark's `.bin`; see inputs.md.
        minLength: 1
        title: Path
        type: string
      root:
        anyOf:
        - type: string
        - type: 'null'
        default: null
        description: 'For a list: the directory or archive that contains its images. By default the list''s directory.'
        title: Root
      aligned:
        anyOf:
        - type: boolean
        - type: 'null'
        default: null
        description: The images are ArcFace crops, and are stored unchanged. None assumes this for packs of 112 px images.
        title: Aligned
      size:
        default: 112
        description: Side of the aligned crops, in pixels.
        maximum: 1024
        minimum: 16
        title: Size
        type: integer
      pairs:
        anyOf:
        - type: string
        - type: 'null'
        default: null
        description: The benchmark's own file of pairs, or CFP's directory of them; see inputs.md. A `.bin` needs none.
        title: Pairs
      protocol:
        default: pairs
        description: '`ijb` is the 1:1 protocol of IJB-B and IJB-C. `path` is then insightface''s directory `IJBB` or `IJBC`.'
        enum:
        - pairs
        - ijb
        title: Protocol
        type: string
      held_out_of:
        anyOf:
        - maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          type: string
        - type: 'null'
        default: null
        description: 'Instead of `path` and `pairs`: a dataset with `hold_out`. Pairs are drawn from its held-out identities.'
        title: Held Out Of
      part_of:
        anyOf:
        - maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          type: string
        - type: 'null'
        default: null
        description: Benchmarks with the same name here are the groups of one, as RFW's four are.
        title: Part Of
      group_from:
        anyOf:
        - minLength: 1
          type: string
        - type: 'null'
        default: null
        description: 'For groups within one list of pairs, as in BFW: the source of each image''s group, as for a dataset.'
        title: Group From
    required: []
    title: BenchmarkSettings
    type: object
    anyOf:
    - required:
      - path
    - required:
      - held_out_of
      properties:
        held_out_of:
          type: string
  ClusterSettings:
    additionalProperties: false
    description: Where and in how many pieces the jobs run.
    properties:
      account:
        anyOf:
        - type: string
        - type: 'null'
        default: null
        description: SLURM's account. None takes your default.
        title: Account
      partition:
        anyOf:
        - type: string
        - type: 'null'
        default: null
        description: SLURM's partition. None takes the cluster's default.
        title: Partition
      gpu_partition:
        anyOf:
        - type: string
        - type: 'null'
        default: null
        description: Another partition for the jobs that ask for a GPU.
        title: Gpu Partition
      gpu_model:
        anyOf:
        - type: string
        - type: 'null'
        default: null
        description: The kind of GPU to ask for, such as `a100`.
        title: Gpu Model
      gpu_request:
        default: gpus
        description: Whether GPUs are requested with sbatch's `--gpus=N` or `--gres=gpu:N`.
        enum:
        - gpus
        - gres
        title: Gpu Request
        type: string
      qos:
        anyOf:
        - minLength: 1
          type: string
        - type: 'null'
        default: null
        description: SLURM's quality of service. None takes your default.
        title: Qos
      gpu_qos:
        anyOf:
        - minLength: 1
          type: string
        - type: 'null'
        default: null
        description: Replaces `qos` for the jobs that request a GPU.
        title: Gpu Qos
      constraint:
        anyOf:
        - minLength: 1
          type: string
        - type: 'null'
        default: null
        description: The node features that every job requires, in the syntax of sbatch's `--constraint`.
        title: Constraint
      gpu_constraint:
        anyOf:
        - minLength: 1
          type: string
        - type: 'null'
        default: null
        description: Replaces `constraint` for the jobs that request a GPU.
        title: Gpu Constraint
      sbatch_options:
        default: []
        description: Other options of sbatch for every job, each as `--name` or `--name=value`.
        items:
          type: string
        title: Sbatch Options
        type: array
      gpus_per_node:
        anyOf:
        - exclusiveMinimum: 0
          type: integer
        - type: 'null'
        default: null
        description: A training with more `gpus` than this is spread over several nodes. None keeps each on one.
        title: Gpus Per Node
      max_minutes:
        default: 1440
        description: No job asks for more time. A training that needs more goes on from its checkpoint in a new job.
        exclusiveMinimum: 0
        title: Max Minutes
        type: integer
      max_memory_mb:
        anyOf:
        - exclusiveMinimum: 0
          type: integer
        - type: 'null'
        default: null
        description: No job asks for more memory. A training asks for enough to cache its data, but runs with less.
        title: Max Memory Mb
      checkpoint_minutes:
        default: 10
        description: Time between a training's checkpoints.
        exclusiveMinimum: 0
        title: Checkpoint Minutes
        type: number
      shards:
        anyOf:
        - exclusiveMinimum: 0
          type: integer
        - const: auto
          type: string
        default: auto
        description: Jobs per dataset for aligning, sampling, measuring and embedding. `auto` is one per 50,000 images.
        title: Shards
    title: ClusterSettings
    type: object
  DatasetMethod:
    anyOf:
    - additionalProperties: false
      description: 'SymFace''s base images: one of each identity, with its latents and its full image.'
      properties:
        method:
          const: base
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        filter:
          anyOf:
          - enum:
            - default
            - icao
            - none
            type: string
          - $ref: '#/$defs/FilterLimits'
          - type: 'null'
          default: null
          description: 'Keep only the images within these limits: `default`, `icao`, or limits of your own.'
        groups:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A table with the columns `identity` (or `name`) and `group`, for groups that the source itself lacks.
          title: Groups
        generator:
          description: The generator to sample.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Generator
          type: string
        truncation:
          default: 0.75
          description: Scales each style's distance from the mean style; 1 leaves it alone.
          exclusiveMinimum: 0
          maximum: 2
          title: Truncation
          type: number
        size:
          default: 112
          description: Side of the stored crops, in pixels.
          maximum: 1024
          minimum: 16
          title: Size
          type: integer
        realign:
          default: true
          description: Find the face in each sample and align it. Off keeps each sample as it is, face or not.
          title: Realign
          type: boolean
        redraws:
          default: 5
          description: How often a sample without a face is drawn again before it is given up.
          minimum: 0
          title: Redraws
          type: integer
        parents:
          default: 32
          description: Training classes that are mixed into each identity (all of them, if there are fewer).
          minimum: 3
          title: Parents
          type: integer
        mix:
          default: skewed
          description: '`skewed` lets no parent stand out. It replaces `gaussian` where too few classes cap `parents` below
            100.'
          enum:
          - skewed
          - gaussian
          title: Mix
          type: string
        spread:
          default: 1.0
          description: How far identities lie from the mean face. At 1 they spread as the classes do.
          exclusiveMinimum: 0
          maximum: 3
          title: Spread
          type: number
        count:
          default: 50000
          description: Images to make, before the filter.
          exclusiveMinimum: 0
          title: Count
          type: integer
      required:
      - generator
      title: BaseImages
      type: object
    - additionalProperties: false
      description: The images of a synthetic dataset that pass the privacy gate, which are those of its release.
      properties:
        method:
          const: gated
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        gated:
          description: The synthetic dataset to take from.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Gated
          type: string
      required:
      - gated
      title: GatedDataset
      type: object
    - additionalProperties: false
      description: Existing images. They count as authentic unless `derived_from` or `synthetic` is set.
      properties:
        path:
          description: A directory, an archive, an image list, a RecordIO pack, Parquet files or a benchmark's `.bin`; see
            inputs.md.
          minLength: 1
          title: Path
          type: string
        root:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: 'For a list: the directory or archive that contains its images. By default the list''s directory.'
          title: Root
        aligned:
          anyOf:
          - type: boolean
          - type: 'null'
          default: null
          description: The images are ArcFace crops, and are stored unchanged. None assumes this for packs of 112 px images.
          title: Aligned
        size:
          default: 112
          description: Side of the aligned crops, in pixels.
          maximum: 1024
          minimum: 16
          title: Size
          type: integer
        identity_from:
          anyOf:
          - minLength: 1
            type: string
          - type: 'null'
          default: null
          description: A column name, `column 3`, `folder 2`, a regex on the path, or `none`. By default chosen by comparing
            faces.
          title: Identity From
        group_from:
          anyOf:
          - minLength: 1
            type: string
          - type: 'null'
          default: null
          description: The same for groups. By default a column of groups, races or genders, and never a directory name.
          title: Group From
        check_labels:
          default: true
          description: Stop if a sample shows that the images with one label are not of one identity.
          title: Check Labels
          type: boolean
        hold_out:
          default: 0
          description: Approximate fraction of the identities to exclude from training, for a benchmark with `held_out_of`.
          exclusiveMaximum: 1
          minimum: 0
          title: Hold Out
          type: number
        method:
          const: imported
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        filter:
          anyOf:
          - enum:
            - default
            - icao
            - none
            type: string
          - $ref: '#/$defs/FilterLimits'
          - type: 'null'
          default: null
          description: 'Keep only the images within these limits: `default`, `icao`, or limits of your own.'
        groups:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A table with the columns `identity` (or `name`) and `group`, for groups that the source itself lacks.
          title: Groups
        derived_from:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - items:
              maxLength: 60
              pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
              type: string
            type: array
          default: []
          description: Marks the set as synthetic, and names every dataset that its generator learned from.
          title: Derived From
        synthetic:
          default: false
          description: Marks the set as synthetic when its generator's training data is not available.
          title: Synthetic
          type: boolean
        licence:
          default: not stated
          description: The terms of use, for the data cards of what is made from this set.
          title: Licence
          type: string
      required:
      - path
      title: ImportedDataset
      type: object
    - additionalProperties: false
      description: 'InterFaceGAN''s edit: move across the linear boundary of one attribute.'
      properties:
        method:
          const: interfacegan
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        filter:
          anyOf:
          - enum:
            - default
            - icao
            - none
            type: string
          - $ref: '#/$defs/FilterLimits'
          - type: 'null'
          default: null
          description: 'Keep only the images within these limits: `default`, `icao`, or limits of your own.'
        groups:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A table with the columns `identity` (or `name`) and `group`, for groups that the source itself lacks.
          title: Groups
        base:
          description: As for `pca_fr`.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Base
          type: string
        identities:
          anyOf:
          - exclusiveMinimum: 0
            type: integer
          - type: 'null'
          default: null
          description: Make mates of only the first so many. Directions are still found from all.
          title: Identities
        apart:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - type: 'null'
          default: null
          description: A recognizer. A base image that it matches with an earlier one gets no mates, and stays out of this
            set.
          title: Apart
        apart_fmr:
          default: 0.01
          description: The false match rate of its threshold on the reference set. A higher one keeps base images further
            apart.
          exclusiveMaximum: 1
          exclusiveMinimum: 0
          title: Apart Fmr
          type: number
        attribute:
          description: The measure to change. `illumination` is the side that the light comes from.
          enum:
          - yaw
          - pitch
          - illumination
          - smile
          - age
          title: Attribute
          type: string
        hold:
          default: []
          description: Measures to keep as they are, by projecting their directions out.
          items:
            enum:
            - yaw
            - pitch
            - illumination
            - smile
            - age
            type: string
          title: Hold
          type: array
        space:
          anyOf:
          - enum:
            - w
            - z
            type: string
          - type: 'null'
          default: null
          description: The latent space to edit in. None gives `w`, or that of the `boundary` file.
          title: Space
        extremes:
          default: 0.02
          description: The share of base images at each end of the measure that the SVM separates.
          exclusiveMinimum: 0
          maximum: 0.5
          title: Extremes
          type: number
        boundary:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: 'Instead of fitting: one of InterFaceGAN''s `.npy` files, or a direction that this workflow wrote.'
          title: Boundary
        distances:
          default:
          - -1.5
          - 1.5
          description: One mate at each of these distances from the base image.
          items:
            type: number
          minItems: 1
          title: Distances
          type: array
        unit:
          default: std
          description: Distances are in units of the latent, or of the base latents' standard deviation along the direction.
          enum:
          - raw
          - std
          title: Unit
          type: string
        targets:
          anyOf:
          - items:
              type: number
            minItems: 1
            type: array
          - type: 'null'
          default: null
          description: 'Instead of `distances`: one mate at each of these values of the measure, such as degrees of yaw.'
          title: Targets
        tolerance:
          anyOf:
          - exclusiveMinimum: 0
            type: number
          - type: 'null'
          default: null
          description: A mate further from its target is rejected. None gives 2 degrees or years, and 0.02 for smile and light.
          title: Tolerance
        max_distance:
          default: 12
          description: A walk to a target goes no further, in `unit`.
          exclusiveMinimum: 0
          title: Max Distance
          type: number
        max_steps:
          default: 12
          description: The maximum number of images to render for each target.
          exclusiveMinimum: 0
          title: Max Steps
          type: integer
      required:
      - base
      - attribute
      title: InterFaceGan
      type: object
    - additionalProperties: false
      description: Identities that are no training class, far from every real person and from each other.
      properties:
        method:
          const: new_identities
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        filter:
          anyOf:
          - enum:
            - default
            - icao
            - none
            type: string
          - $ref: '#/$defs/FilterLimits'
          - type: 'null'
          default: null
          description: 'Keep only the images within these limits: `default`, `icao`, or limits of your own.'
        groups:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A table with the columns `identity` (or `name`) and `group`, for groups that the source itself lacks.
          title: Groups
        generator:
          description: The generator to sample.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Generator
          type: string
        truncation:
          default: 1.0
          description: Scales each style's distance from the mean style; 1 leaves it alone.
          exclusiveMinimum: 0
          maximum: 2
          title: Truncation
          type: number
        size:
          default: 112
          description: Side of the stored crops, in pixels.
          maximum: 1024
          minimum: 16
          title: Size
          type: integer
        realign:
          default: true
          description: Find the face in each sample and align it. Off keeps each sample as it is, face or not.
          title: Realign
          type: boolean
        redraws:
          default: 5
          description: How often a sample without a face is drawn again before it is given up.
          minimum: 0
          title: Redraws
          type: integer
        parents:
          default: 32
          description: Training classes that are mixed into each identity (all of them, if there are fewer).
          minimum: 3
          title: Parents
          type: integer
        mix:
          default: skewed
          description: '`skewed` lets no parent stand out. It replaces `gaussian` where too few classes cap `parents` below
            100.'
          enum:
          - skewed
          - gaussian
          title: Mix
          type: string
        spread:
          default: 1.0
          description: How far identities lie from the mean face. At 1 they spread as the classes do.
          exclusiveMinimum: 0
          maximum: 3
          title: Spread
          type: number
        identities:
          description: How many identities to make. There may be more than the generator has classes.
          exclusiveMinimum: 0
          title: Identities
          type: integer
        images_per_identity:
          default: 50
          description: Images to make of each identity.
          exclusiveMinimum: 0
          title: Images Per Identity
          type: integer
        min_images:
          anyOf:
          - exclusiveMinimum: 0
            type: integer
          - type: 'null'
          default: null
          description: An identity with fewer usable images is refused. None gives half of `images_per_identity`.
          title: Min Images
        guide:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - type: 'null'
          default: null
          description: The recognizer that selects candidates. By default the gate's first judge.
          title: Guide
        tries_per_identity:
          default: 20
          description: The search stops after this many candidates per identity asked for.
          exclusiveMinimum: 0
          title: Tries Per Identity
          type: integer
        leakage_percentile:
          default: 95
          description: As `privacy.percentile`, for selection. Being stricter than the gate leaves a margin.
          maximum: 100
          minimum: 0
          title: Leakage Percentile
          type: number
        leakage:
          anyOf:
          - exclusiveMaximum: 1
            exclusiveMinimum: -1
            type: number
          - type: 'null'
          default: null
          description: 'Instead of that percentile: the highest cosine between an image, or a centre, and a real photo.'
          title: Leakage
        separation_percentile:
          default: 99
          description: Two kept identities are less alike than this percentile of real people and their nearest neighbours.
          maximum: 100
          minimum: 0
          title: Separation Percentile
          type: number
        separation:
          anyOf:
          - exclusiveMaximum: 1
            exclusiveMinimum: -1
            type: number
          - type: 'null'
          default: null
          description: 'Instead of that percentile: the highest cosine between two kept identities'' centres, under the guide.'
          title: Separation
        drift_percentile:
          default: 1
          description: An image fits its identity at least as well as this percentile of real photos fit theirs.
          maximum: 100
          minimum: 0
          title: Drift Percentile
          type: number
      required:
      - generator
      title: NewIdentities
      type: object
      anyOf:
      - required:
        - identities
      - required:
        - recipe
        properties:
          recipe:
            enum:
            - small
    - additionalProperties: false
      description: 'SymFace''s Algorithm 1: walk along principal components while a recognizer still sees the same person.'
      properties:
        method:
          const: pca_fr
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        filter:
          anyOf:
          - enum:
            - default
            - icao
            - none
            type: string
          - $ref: '#/$defs/FilterLimits'
          - type: 'null'
          default: null
          description: 'Keep only the images within these limits: `default`, `icao`, or limits of your own.'
        groups:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A table with the columns `identity` (or `name`) and `group`, for groups that the source itself lacks.
          title: Groups
        base:
          description: 'The base images, a dataset with `method: base`. Its filter applies here too, unless `filter` is set.'
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Base
          type: string
        identities:
          anyOf:
          - exclusiveMinimum: 0
            type: integer
          - type: 'null'
          default: null
          description: Make mates of only the first so many. Directions are still found from all.
          title: Identities
        apart:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - type: 'null'
          default: null
          description: A recognizer. A base image that it matches with an earlier one gets no mates, and stays out of this
            set.
          title: Apart
        apart_fmr:
          default: 0.01
          description: The false match rate of its threshold on the reference set. A higher one keeps base images further
            apart.
          exclusiveMaximum: 1
          exclusiveMinimum: 0
          title: Apart Fmr
          type: number
        guide:
          description: The recognizer that checks each step.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Guide
          type: string
        components:
          default:
          - 1
          - 2
          description: The principal components to use, counted from 1. Each points the way that makes its largest entry positive.
          items:
            exclusiveMinimum: 0
            type: integer
          minItems: 1
          title: Components
          type: array
        direction:
          default: positive
          description: Which way to walk along each.
          enum:
          - positive
          - negative
          - both
          title: Direction
          type: string
        step:
          default: 0.2
          description: Length of a step.
          exclusiveMinimum: 0
          title: Step
          type: number
        unit:
          default: raw
          description: A step is in units of w, or of the base latents' standard deviation along its direction.
          enum:
          - raw
          - std
          title: Unit
          type: string
        threshold:
          default: 0.8
          description: The least cosine with the base image. 0.8 suits ArcFace.
          exclusiveMaximum: 1
          exclusiveMinimum: -1
          title: Threshold
          type: number
        threshold_percentile:
          anyOf:
          - maximum: 100
            minimum: 0
            type: number
          - type: 'null'
          default: null
          description: 'Instead of `threshold`: this percentile of the guide''s genuine scores on the reference set.'
          title: Threshold Percentile
        max_false_matches:
          default: 0.01
          description: The highest false match rate that the threshold may have.
          maximum: 1
          minimum: 0
          title: Max False Matches
          type: number
        keep:
          default: last
          description: The last accepted step of each walk, or all of them.
          enum:
          - last
          - all
          title: Keep
          type: string
        leap_margin:
          default: 0.02
          description: 'With `keep: last`, a walk skips steps until it is this share of the threshold''s angle from it. 1
            skips none.'
          maximum: 1
          minimum: 0
          title: Leap Margin
          type: number
        max_steps:
          default: 100
          description: A walk ends here at the latest.
          exclusiveMinimum: 0
          title: Max Steps
          type: integer
        halvings:
          default: 0
          description: If the first step fails, how often to try again at half the length. After that the walk gives no mate.
          minimum: 0
          title: Halvings
          type: integer
        random_mates:
          default: 0
          description: 'Instead of one walk per component: this many per identity, each along a random mix of them.'
          minimum: 0
          title: Random Mates
          type: integer
        highest_target:
          anyOf:
          - exclusiveMaximum: 1
            exclusiveMinimum: -1
            type: number
          - type: 'null'
          default: null
          description: Each random walk stops at a cosine drawn between the threshold and this. None gives halfway to 1.
          title: Highest Target
      required:
      - base
      - guide
      title: PcaFr
      type: object
    - additionalProperties: false
      description: 'The IDnet paper''s synthesis: one identity per training class.'
      properties:
        method:
          const: per_class
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        filter:
          anyOf:
          - enum:
            - default
            - icao
            - none
            type: string
          - $ref: '#/$defs/FilterLimits'
          - type: 'null'
          default: null
          description: 'Keep only the images within these limits: `default`, `icao`, or limits of your own.'
        groups:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A table with the columns `identity` (or `name`) and `group`, for groups that the source itself lacks.
          title: Groups
        generator:
          description: The generator to sample.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Generator
          type: string
        truncation:
          default: 1.0
          description: Scales each style's distance from the mean style; 1 leaves it alone.
          exclusiveMinimum: 0
          maximum: 2
          title: Truncation
          type: number
        size:
          default: 112
          description: Side of the stored crops, in pixels.
          maximum: 1024
          minimum: 16
          title: Size
          type: integer
        realign:
          default: true
          description: Find the face in each sample and align it. Off keeps each sample as it is, face or not.
          title: Realign
          type: boolean
        redraws:
          default: 5
          description: How often a sample without a face is drawn again before it is given up.
          minimum: 0
          title: Redraws
          type: integer
        images_per_identity:
          default: 50
          description: Images to make of each identity.
          exclusiveMinimum: 0
          title: Images Per Identity
          type: integer
      required:
      - generator
      title: PerClass
      type: object
    - additionalProperties: false
      description: Identities as the generator draws them, with no selection. Any generator can do this.
      properties:
        method:
          const: random_identities
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        filter:
          anyOf:
          - enum:
            - default
            - icao
            - none
            type: string
          - $ref: '#/$defs/FilterLimits'
          - type: 'null'
          default: null
          description: 'Keep only the images within these limits: `default`, `icao`, or limits of your own.'
        groups:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A table with the columns `identity` (or `name`) and `group`, for groups that the source itself lacks.
          title: Groups
        generator:
          description: The generator to sample.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Generator
          type: string
        truncation:
          default: 1.0
          description: Scales each style's distance from the mean style; 1 leaves it alone.
          exclusiveMinimum: 0
          maximum: 2
          title: Truncation
          type: number
        size:
          default: 112
          description: Side of the stored crops, in pixels.
          maximum: 1024
          minimum: 16
          title: Size
          type: integer
        realign:
          default: true
          description: Find the face in each sample and align it. Off keeps each sample as it is, face or not.
          title: Realign
          type: boolean
        redraws:
          default: 5
          description: How often a sample without a face is drawn again before it is given up.
          minimum: 0
          title: Redraws
          type: integer
        parents:
          default: 32
          description: Training classes that are mixed into each identity (all of them, if there are fewer).
          minimum: 3
          title: Parents
          type: integer
        mix:
          default: skewed
          description: '`skewed` lets no parent stand out. It replaces `gaussian` where too few classes cap `parents` below
            100.'
          enum:
          - skewed
          - gaussian
          title: Mix
          type: string
        spread:
          default: 1.0
          description: How far identities lie from the mean face. At 1 they spread as the classes do.
          exclusiveMinimum: 0
          maximum: 3
          title: Spread
          type: number
        identities:
          description: How many identities to make.
          exclusiveMinimum: 0
          title: Identities
          type: integer
        images_per_identity:
          default: 50
          description: Images to make of each identity.
          exclusiveMinimum: 0
          title: Images Per Identity
          type: integer
      required:
      - generator
      - identities
      title: RandomIdentities
      type: object
  EvaluationSettings:
    additionalProperties: false
    description: How the datasets are scored.
    properties:
      impostors_per_image:
        default: 100
        description: Images of other identities that each image is compared with.
        exclusiveMinimum: 0
        title: Impostors Per Image
        type: integer
      bootstrap:
        default: 500
        description: Bootstrap resamples of the identities behind each 95% interval.
        minimum: 20
        title: Bootstrap
        type: integer
      judges:
        anyOf:
        - maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          type: string
        - items:
            maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          type: array
        default: []
        description: The recognizers that score every dataset.
        title: Judges
      reference:
        anyOf:
        - maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          type: string
        - type: 'null'
        default: null
        description: The authentic dataset that the others are compared with. By default the first.
        title: Reference
      baseline:
        anyOf:
        - maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          type: string
        - type: 'null'
        default: null
        description: The recognizer that the others are compared with. By default the first that learns from the reference
          alone.
        title: Baseline
      features:
        anyOf:
        - type: string
        - $ref: '#/$defs/Weights'
        - type: 'null'
        default: null
        description: An ImageNet ResNet for KID, precision and recall, such as `timm/resnet50.a1_in1k`. None takes the first
          judge.
      realism_images:
        default: 5000
        description: The most images of each set that those three are measured on.
        maximum: 50000
        minimum: 10
        title: Realism Images
        type: integer
      metrics:
        anyOf:
        - patternProperties:
            ^[A-Za-z0-9][A-Za-z0-9_.-]*$:
              $ref: '#/$defs/Metric'
          propertyNames:
            maxLength: 60
          type: object
        - type: 'null'
        default: {}
        description: Metrics from plug-ins, by name. Each scores every dataset under every judge.
        title: Metrics
    title: EvaluationSettings
    type: object
  GeneratorMethod:
    anyOf:
    - additionalProperties: false
      description: A StyleGAN2 conditioned on a recognizer's embedding. It needs an earlier release's finished checkpoint.
      properties:
        method:
          const: decoder
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        train_on:
          description: The dataset that it was trained on.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Train On
          type: string
        conditioned_on:
          description: The IResNet recognizer that gave the identity codes and the perceptual loss.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Conditioned On
          type: string
        resolution:
          default: 64
          description: Side of the generated images, in pixels.
          enum:
          - 16
          - 32
          - 64
          - 128
          - 256
          - 512
          - 1024
          title: Resolution
          type: integer
        identity_size:
          default: 96
          description: Principal components of the embeddings that describe an identity.
          exclusiveMinimum: 0
          title: Identity Size
          type: integer
        latent_size:
          default: 128
          description: Length of z, which encodes everything but the identity.
          exclusiveMinimum: 0
          title: Latent Size
          type: integer
        channel_base:
          default: 2048
          description: A block of r pixels has this many channels, divided by r.
          exclusiveMinimum: 0
          title: Channel Base
          type: integer
        channel_max:
          default: 64
          description: No block has more channels than this.
          exclusiveMinimum: 0
          title: Channel Max
          type: integer
        epochs:
          default: 20
          description: Passes over the data.
          exclusiveMinimum: 0
          title: Epochs
          type: integer
        batch_size:
          default: 16
          description: Images per step.
          minimum: 2
          title: Batch Size
          type: integer
        learning_rate:
          default: 0.03
          description: Adam's peak learning rate.
          exclusiveMinimum: 0
          title: Learning Rate
          type: number
        code_noise:
          default: 0.1
          description: Training noise on both codes, relative to their standard deviation.
          minimum: 0
          title: Code Noise
          type: number
        perceptual_weight:
          default: 0.3
          description: Weight of the perceptual loss, relative to the pixel and edge losses.
          minimum: 0
          title: Perceptual Weight
          type: number
        grain:
          default: 0.7
          description: Scale of the noise added to samples. At 1 it has the covariance of the reconstruction errors.
          minimum: 0
          title: Grain
          type: number
      required:
      - train_on
      - conditioned_on
      title: TrainedDecoder
      type: object
    - additionalProperties: false
      description: Decodes a face from a recognizer's embedding, then warps and relights it. The recommended generator.
      properties:
        resolution:
          default: 64
          description: Side of the generated images, in pixels.
          maximum: 1024
          minimum: 16
          title: Resolution
          type: integer
        identity_size:
          default: 96
          description: Principal components of the embeddings that describe an identity.
          exclusiveMinimum: 0
          title: Identity Size
          type: integer
        latent_size:
          default: 64
          description: Length of z, which describes pose, light, expression and background.
          exclusiveMinimum: 0
          title: Latent Size
          type: integer
        width:
          default: 64
          description: Channels of the widest layers. The encoder and the discriminator grow with it.
          minimum: 8
          title: Width
          type: integer
        method:
          const: deformer
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        train_on:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - items:
              maxLength: 60
              pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
              type: string
            type: array
          description: One dataset or several. The first one's identities are the classes; an unlabelled image is one.
          title: Train On
        conditioned_on:
          description: The recognizer whose embeddings stand for the identities.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Conditioned On
          type: string
        features_from:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - type: 'null'
          default: null
          description: The IResNet whose features give the perceptual loss. None takes `conditioned_on`.
          title: Features From
        latent_nats:
          default: 80
          description: The information budget of z per image, in nats. With more, the identity starts to leak into z.
          exclusiveMinimum: 0
          title: Latent Nats
          type: number
        steps:
          default: 3300
          description: The number of training steps.
          exclusiveMinimum: 0
          title: Steps
          type: integer
        batch_size:
          default: 16
          description: Training images per step. Each step also samples half as many new identities.
          minimum: 2
          title: Batch Size
          type: integer
        gpus:
          default: 1
          description: GPUs that share each batch. On a CPU, that many processes.
          exclusiveMinimum: 0
          title: Gpus
          type: integer
        learning_rate:
          default: 0.01
          description: Muon's rate. It falls to zero over the second half. The discriminator's is twice as high.
          exclusiveMinimum: 0
          title: Learning Rate
          type: number
        perceptual_weight:
          default: 0.3
          description: Weight of the error in the recognizer's features, beside that in pixels and edges.
          minimum: 0
          title: Perceptual Weight
          type: number
        identity_weight:
          default: 0.03
          description: Weight of the identity loss between the images of new identities and their codes.
          minimum: 0
          title: Identity Weight
          type: number
        adversarial_weight:
          default: 0.5
          description: The norm of the adversarial gradient on an image, relative to that of the reconstruction gradient.
          minimum: 0
          title: Adversarial Weight
          type: number
        turn:
          default: 25
          description: In sampling, each image's identity code is rotated from its class's by about this many degrees.
          maximum: 60
          minimum: 0
          title: Turn
          type: number
        variation:
          default: 1
          description: In sampling, how much pose, light, expression and background vary. At 1 they vary as in the training
            set.
          maximum: 2
          minimum: 0
          title: Variation
          type: number
      required:
      - train_on
      - conditioned_on
      title: TrainedDeformer
      type: object
    - additionalProperties: false
      description: 'A generator that exists already: ours, a StyleGAN2-ADA or IDnet `.pkl`, rosinality''s `.pt`, or StyleGAN
        1.'
      properties:
        weights:
          description: A file, a URL, a hub repository (`owner/name` or `hf://owner/name@revision/file`), or a name from the
            catalog.
          minLength: 1
          title: Weights
          type: string
        sha256:
          anyOf:
          - pattern: ^[0-9a-fA-F]{64}$
            type: string
          - type: 'null'
          default: null
          description: A file with another checksum is refused.
          title: Sha256
        licence:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: The weights' terms of use, for data cards.
          title: Licence
        method:
          const: pretrained
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        trained_on:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - items:
              maxLength: 60
              pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
              type: string
            type: array
          default: []
          description: Every dataset that it, or its third player, learned from. Without this its sets cannot be checked.
          title: Trained On
      required:
      - weights
      title: PretrainedGenerator
      type: object
    - additionalProperties: false
      description: 'A class-conditional StyleGAN2-ADA: SFace with two players, IDnet with three.'
      properties:
        resolution:
          default: 128
          description: Side length of the generated images, in pixels.
          enum:
          - 16
          - 32
          - 64
          - 128
          - 256
          - 512
          - 1024
          title: Resolution
          type: integer
        latent_size:
          default: 512
          description: Dimension of z.
          exclusiveMinimum: 0
          title: Latent Size
          type: integer
        style_size:
          default: 512
          description: Dimension of w and of the class embedding.
          exclusiveMinimum: 0
          title: Style Size
          type: integer
        mapping_layers:
          default: 8
          description: Number of layers in the mapping network from z to w.
          exclusiveMinimum: 0
          title: Mapping Layers
          type: integer
        mapping_rate:
          default: 0.01
          description: Learning-rate multiplier of the generator's mapping layers.
          exclusiveMinimum: 0
          title: Mapping Rate
          type: number
        channel_base:
          default: 16384
          description: A block at resolution r has `channel_base / r` channels.
          exclusiveMinimum: 0
          title: Channel Base
          type: integer
        channel_max:
          default: 512
          description: Maximum number of channels in a block.
          exclusiveMinimum: 0
          title: Channel Max
          type: integer
        activation_clamp:
          anyOf:
          - exclusiveMinimum: 0
            type: number
          - type: 'null'
          default: 256
          description: The generator's activations are clamped to this magnitude, as in StyleGAN2-ADA.
          title: Activation Clamp
        method:
          const: stylegan
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        train_on:
          description: The dataset to learn. Its identities are the classes.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Train On
          type: string
        id3:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - type: 'null'
          default: null
          description: The IResNet recognizer that is the third player. None gives SFace.
          title: Id3
        start_from:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - type: 'null'
          default: null
          description: A StyleGAN2 among the generators to go on from. It decides the network's shape.
          title: Start From
        epochs:
          default: 50
          description: Passes over the data.
          exclusiveMinimum: 0
          title: Epochs
          type: integer
        batch_size:
          default: 32
          description: Images per step.
          minimum: 2
          title: Batch Size
          type: integer
        gpus:
          default: 1
          description: GPUs that share each batch. On a CPU, that many processes.
          exclusiveMinimum: 0
          title: Gpus
          type: integer
        learning_rate:
          default: 0.0025
          description: Adam's rate for the generator.
          exclusiveMinimum: 0
          title: Learning Rate
          type: number
        discriminator_rate:
          default: 0.0025
          description: Adam's rate for the discriminator.
          exclusiveMinimum: 0
          title: Discriminator Rate
          type: number
        discriminator_lead:
          default: 0
          description: Steps that a fresh discriminator learns alone, so that it does not spoil a warm start.
          minimum: 0
          title: Discriminator Lead
          type: integer
        r1_gamma:
          anyOf:
          - minimum: 0
            type: number
          - type: 'null'
          default: null
          description: Weight of the R1 penalty. None gives 0.0002 x resolution x resolution / batch_size.
          title: R1 Gamma
        r1_interval:
          default: 16
          description: Steps between R1 penalties.
          exclusiveMinimum: 0
          title: R1 Interval
          type: integer
        path_length_weight:
          default: 2.0
          description: Weight of the path-length penalty.
          minimum: 0
          title: Path Length Weight
          type: number
        path_length_interval:
          default: 4
          description: Steps between path-length penalties.
          exclusiveMinimum: 0
          title: Path Length Interval
          type: integer
        style_mixing:
          default: 0.9
          description: Share of the steps that mix two latents of one class.
          maximum: 1
          minimum: 0
          title: Style Mixing
          type: number
        ema_kimg:
          anyOf:
          - exclusiveMinimum: 0
            type: number
          - type: 'null'
          default: null
          description: Half-life of the averaged generator in thousands of images. None gives batch_size x 10 / 32.
          title: Ema Kimg
        ema_rampup:
          default: 0.05
          description: The half-life is at most this share of the images seen so far.
          exclusiveMinimum: 0
          title: Ema Rampup
          type: number
        minibatch_std_group:
          default: 4
          description: Images that the discriminator's minibatch statistic compares.
          exclusiveMinimum: 0
          title: Minibatch Std Group
          type: integer
        ada:
          anyOf:
          - $ref: '#/$defs/AdaSettings'
          - type: 'null'
          default:
            target: 0.6
            max_p: 0.8
            ramp_kimg: 500.0
          description: See `ada` below.
        identity:
          anyOf:
          - $ref: '#/$defs/IdentityLossSettings'
          - type: 'null'
          default:
            weight: 0.05
            bns_weight: 0.1
            scale: 64.0
            margin_start: 0.0
            margin_step: 0.05
            margin_epochs: 7.0
            margin_max: 0.35
            learning_rate: 0.02
            momentum: 0.9
          description: See `identity` below.
        warm_start:
          anyOf:
          - $ref: '#/$defs/WarmStartSettings'
          - type: 'null'
          default: null
          description: See `warm_start` below. None starts from random weights, as the paper does.
      required:
      - train_on
      title: TrainedGenerator
      type: object
  LfwFiles:
    additionalProperties: false
    description: Your own copy of Labeled Faces in the Wild, for `lfw:train`, `lfw:more`, `lfw:test` and `lfw:pairs`.
    properties:
      archive:
        anyOf:
        - type: string
        - type: 'null'
        default: null
        description: Its `lfw.tgz`, or another archive or a directory with those images. None downloads it.
        title: Archive
      pairs:
        anyOf:
        - type: string
        - type: 'null'
        default: null
        description: Its official `pairs.txt`. None downloads it.
        title: Pairs
    title: LfwFiles
    type: object
  Metric:
    type: object
  PrivacySettings:
    additionalProperties: false
    description: Settings of the audit of synthetic sets, and of the gate on releases and the report.
    properties:
      judges:
        anyOf:
        - maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          type: string
        - items:
            maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          type: array
        - type: 'null'
        default: null
        description: Recognizers that search synthetic sets for real identities. Defaults to `evaluation.judges`.
        title: Judges
      percentile:
        default: 99
        description: Match threshold, as a percentile of each real image's maximum non-mated score.
        maximum: 100
        minimum: 0
        title: Percentile
        type: number
      min_power:
        default: 0.5
        description: 'Minimum power to clear an image: a lower bound on a judge''s detection rate at that image''s quality.'
        maximum: 1
        minimum: 0
        title: Min Power
        type: number
      max_unsearched:
        default: 0.02
        description: Maximum fraction of unreadable or faceless source images with which an external set can still be checked.
        maximum: 1
        minimum: 0
        title: Max Unsearched
        type: number
      unseen:
        anyOf:
        - maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          type: string
        - type: 'null'
        default: null
        description: Authentic dataset of identities that were never trained on, as a control for the training identities.
        title: Unseen
      allow_unchecked:
        anyOf:
        - maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          type: string
        - items:
            maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          type: array
        default: []
        description: Synthetic sets that may be released and shown although the gate cannot check them, unless they leak.
        title: Allow Unchecked
    title: PrivacySettings
    type: object
  QualityAlgorithm:
    anyOf:
    - additionalProperties: false
      description: FaceQnet v1, loaded from its Keras file.
      properties:
        weights:
          default: faceqnet-v1
          description: The Keras file, specified like the weights of any other model.
          title: Weights
          type: string
        sha256:
          anyOf:
          - pattern: ^[0-9a-fA-F]{64}$
            type: string
          - type: 'null'
          default: null
          description: A file with another checksum is refused.
          title: Sha256
        licence:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: The weights' terms of use, for data cards.
          title: Licence
        method:
          const: faceqnet
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
      title: FaceQnet
      type: object
    - additionalProperties: false
      description: A regressor that the study trains as in FaceQnet, on each image's similarity to its identity's best image.
      properties:
        method:
          const: faceqnet_style
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        train_on:
          description: The training dataset.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Train On
          type: string
        labeller:
          description: The recognizer whose scores are the labels.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Labeller
          type: string
        identities:
          default: 300
          description: Number of training identities, with up to 20 images each.
          exclusiveMinimum: 0
          title: Identities
          type: integer
        degraded_copies:
          default: 2
          description: Blurred, occluded, dark or noisy copies to add of each image.
          minimum: 0
          title: Degraded Copies
          type: integer
        width:
          default: 16
          description: Channels in the first stage of its IResNet-18.
          exclusiveMinimum: 0
          title: Width
          type: integer
        input_size:
          default: 64
          description: Crops are resized to this many pixels.
          maximum: 1024
          minimum: 16
          title: Input Size
          type: integer
        epochs:
          default: 10
          description: Passes over the data.
          exclusiveMinimum: 0
          title: Epochs
          type: integer
        learning_rate:
          default: 0.003
          description: AdamW's peak learning rate.
          exclusiveMinimum: 0
          title: Learning Rate
          type: number
      required:
      - train_on
      - labeller
      title: FaceQnetStyle
      type: object
    - additionalProperties: false
      description: An ONNX quality model that takes aligned crops.
      properties:
        weights:
          description: A file, a URL, a hub repository (`owner/name` or `hf://owner/name@revision/file`), or a name from the
            catalog.
          minLength: 1
          title: Weights
          type: string
        sha256:
          anyOf:
          - pattern: ^[0-9a-fA-F]{64}$
            type: string
          - type: 'null'
          default: null
          description: A file with another checksum is refused.
          title: Sha256
        licence:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: The weights' terms of use, for data cards.
          title: Licence
        method:
          const: onnx
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        lower_is_better:
          default: false
          description: Negate the scores, for a measure of degradation such as blur.
          title: Lower Is Better
          type: boolean
        colour:
          default: rgb
          description: Channel order of the model's input.
          enum:
          - rgb
          - bgr
          title: Colour
          type: string
        pixels:
          default: auto
          description: Value range of the model's input. `auto` is 0..255 if the model scales its input, and otherwise -1..1.
          enum:
          - auto
          - -1..1
          - 0..1
          - 0..255
          title: Pixels
          type: string
        output:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: Name of the output that holds the quality score, if the model has several outputs.
          title: Output
      required:
      - weights
      title: OnnxQuality
      type: object
    - additionalProperties: false
      description: A table of image names and quality scores, such as OFIQ's CSV.
      properties:
        method:
          const: scores
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        lower_is_better:
          default: false
          description: Negate the scores, for a measure of degradation such as blur.
          title: Lower Is Better
          type: boolean
        path:
          description: The file of results.
          title: Path
          type: string
        datasets:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - items:
              maxLength: 60
              pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
              type: string
            type: array
          - type: 'null'
          default: null
          description: 'The datasets that the results cover. By default all that have image files: the imported and the released.'
          title: Datasets
        column:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: Name of the score column, or of an OFIQ component. By default the only such column, or the unified
            score.
          title: Column
      required:
      - path
      title: QualityScores
      type: object
    - additionalProperties: false
      description: 'SER-FIQ: the robustness of an image''s embedding under dropout.'
      properties:
        method:
          const: serfiq
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        recognizer:
          description: An IResNet recognizer that was trained with dropout.
          maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          title: Recognizer
          type: string
        passes:
          default: 100
          description: Number of dropout masks per image.
          minimum: 2
          title: Passes
          type: integer
      required:
      - recognizer
      title: SerFiq
      type: object
  QualitySettings:
    additionalProperties: false
    description: The filter's models, and SymFace's analyses.
    properties:
      pose:
        anyOf:
        - type: string
        - $ref: '#/$defs/Weights'
        - type: 'null'
        default: null
        description: img2pose's weights, or Hopenet's such as `facexlib-hopenet`. None estimates the pose from the five landmarks.
      age:
        anyOf:
        - type: string
        - $ref: '#/$defs/Weights'
        - type: 'null'
        default: null
        description: C3AE's weights, such as `c3ae`. None leaves age not checked.
      algorithms:
        anyOf:
        - patternProperties:
            ^[A-Za-z0-9][A-Za-z0-9_.-]*$:
              $ref: '#/$defs/QualityAlgorithm'
          propertyNames:
            maxLength: 60
          type: object
        - type: 'null'
        default: {}
        description: Face image quality algorithms, by name.
        title: Algorithms
      datasets:
        anyOf:
        - maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          type: string
        - items:
            maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          type: array
        - type: 'null'
        default: null
        description: The datasets that the analyses compare. By default all.
        title: Datasets
      benchmark:
        anyOf:
        - maxLength: 60
          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
          type: string
        - type: 'null'
        default: null
        description: Sets the threshold at FMR 0.1%. By default the first; if it is too small, the reference set does.
        title: Benchmark
      starting_error:
        default: 0.05
        description: The false non-match rate at which each EDC curve starts.
        exclusiveMaximum: 1
        exclusiveMinimum: 0
        title: Starting Error
        type: number
      discard_limit:
        default: 0.2
        description: The pAUC is the area up to this share of discarded pairs.
        exclusiveMinimum: 0
        maximum: 1
        title: Discard Limit
        type: number
    title: QualitySettings
    type: object
  RecognizerMethod:
    anyOf:
    - additionalProperties: false
      description: 'An external matcher''s embeddings, compared by cosine: an `.npz` of `names` and `embeddings`, or a table.'
      properties:
        method:
          const: embeddings
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        path:
          description: The file of results.
          title: Path
          type: string
        datasets:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - items:
              maxLength: 60
              pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
              type: string
            type: array
          - type: 'null'
          default: null
          description: 'The datasets that the results cover. By default all that have image files: the imported and the released.'
          title: Datasets
      required:
      - path
      title: EmbeddingsMatcher
      type: object
    - additionalProperties: false
      description: An IResNet trained with CosFace, ArcFace or AdaFace.
      properties:
        depth:
          default: 50
          description: Number of layers of the IResNet.
          enum:
          - 18
          - 34
          - 50
          - 100
          title: Depth
          type: integer
        width:
          default: 64
          description: Number of channels in the first stage. Each later stage doubles it.
          exclusiveMinimum: 0
          title: Width
          type: integer
        input_size:
          default: 112
          description: Side length to which the crops are resized, in pixels.
          maximum: 1024
          minimum: 16
          title: Input Size
          type: integer
        embedding_size:
          default: 512
          description: Dimension of an embedding.
          exclusiveMinimum: 0
          title: Embedding Size
          type: integer
        dropout:
          default: 0.4
          description: Dropout rate before the embedding layer.
          exclusiveMaximum: 1
          minimum: 0
          title: Dropout
          type: number
        method:
          const: iresnet
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        train_on:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - items:
              maxLength: 60
              pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
              type: string
            type: array
          description: One dataset or several. Identities of different sets are different classes.
          title: Train On
        equal_shares:
          default: false
          description: Repeat the smaller of several datasets, so that each gives as many of an epoch's images as the largest.
          title: Equal Shares
          type: boolean
        epochs:
          default: 40
          description: Passes over the data.
          exclusiveMinimum: 0
          title: Epochs
          type: integer
        steps:
          anyOf:
          - exclusiveMinimum: 0
            type: integer
          - type: 'null'
          default: null
          description: Replaces `epochs` and `learning_rate_steps`. The learning rate warms up for 10%, then decays to zero.
          title: Steps
        batch_size:
          default: 512
          description: Images per step.
          minimum: 2
          title: Batch Size
          type: integer
        gpus:
          default: 1
          description: GPUs that share each batch. On a CPU, that many processes.
          exclusiveMinimum: 0
          title: Gpus
          type: integer
        micro_batches:
          default: 1
          description: 'Gradient accumulation: each GPU splits its images into this many parts, which needs less memory.'
          exclusiveMinimum: 0
          title: Micro Batches
          type: integer
        partial_fc:
          default: 1.0
          description: 'Partial FC: the fraction of classes in each step''s softmax, which are the batch''s own and random
            others.'
          exclusiveMinimum: 0
          maximum: 1
          title: Partial Fc
          type: number
        optimiser:
          default: sgd
          description: AdamW needs a `learning_rate` near 0.01 and a `weight_decay` near 0.1. Muon needs 0.05 and 0.2.
          enum:
          - sgd
          - adamw
          - muon
          title: Optimiser
          type: string
        learning_rate:
          default: 0.1
          description: Peak learning rate.
          exclusiveMinimum: 0
          title: Learning Rate
          type: number
        learning_rate_steps:
          default:
          - 22
          - 30
          - 40
          description: The learning rate is divided by 10 after each of these numbers of epochs.
          items:
            exclusiveMinimum: 0
            type: integer
          title: Learning Rate Steps
          type: array
        momentum:
          default: 0.9
          description: SGD's or Muon's momentum, or AdamW's first beta.
          maximum: 1
          minimum: 0
          title: Momentum
          type: number
        weight_decay:
          default: 0.0005
          description: Applies to every parameter.
          minimum: 0
          title: Weight Decay
          type: number
        gradient_clip:
          default: 5.0
          description: Maximum norm of the backbone's gradient.
          exclusiveMinimum: 0
          title: Gradient Clip
          type: number
        loss:
          default: cosface
          description: The kind of margin.
          enum:
          - cosface
          - arcface
          - adaface
          title: Loss
          type: string
        scale:
          default: 64.0
          description: The loss's s.
          exclusiveMinimum: 0
          title: Scale
          type: number
        margin:
          default: 0.35
          description: The loss's m. Unless you set it, ArcFace has 0.5 and AdaFace 0.4, as in their papers.
          maximum: 1
          minimum: 0
          title: Margin
          type: number
        mirror:
          default: true
          description: Flip half of the images horizontally.
          title: Mirror
          type: boolean
        augment_operations:
          default: 4
          description: RandAugment's N. 0 disables it.
          minimum: 0
          title: Augment Operations
          type: integer
        augment_magnitude:
          default: 16
          description: RandAugment's M. Each operation samples its magnitude from 1 to M.
          maximum: 30
          minimum: 1
          title: Augment Magnitude
          type: integer
        erasing:
          default: 0
          description: 'Random erasing: the fraction of images in which a rectangle is filled with noise.'
          maximum: 1
          minimum: 0
          title: Erasing
          type: number
        onnx:
          default: false
          description: Also export the trained model as ONNX.
          title: Onnx
          type: boolean
      required:
      - train_on
      title: TrainedRecognizer
      type: object
    - additionalProperties: false
      description: 'A pretrained recognizer: `dlib`, EdgeFace, an IResNet, facenet-pytorch''s model, or an ONNX file.'
      properties:
        weights:
          description: A file, a URL, a hub repository (`owner/name` or `hf://owner/name@revision/file`), or a name from the
            catalog.
          minLength: 1
          title: Weights
          type: string
        sha256:
          anyOf:
          - pattern: ^[0-9a-fA-F]{64}$
            type: string
          - type: 'null'
          default: null
          description: A file with another checksum is refused.
          title: Sha256
        licence:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: The weights' terms of use, for data cards.
          title: Licence
        colour:
          default: auto
          description: Channel order in training. `auto` is BGR for AdaFace, MagFace and facexlib, and otherwise RGB.
          enum:
          - auto
          - rgb
          - bgr
          title: Colour
          type: string
        pixels:
          default: auto
          description: Input range. `auto` is 0..1 for MagFace, 0..255 if an ONNX model scales its input, and otherwise -1..1.
          enum:
          - auto
          - -1..1
          - 0..1
          - 0..255
          title: Pixels
          type: string
        dropout:
          anyOf:
          - exclusiveMaximum: 1
            minimum: 0
            type: number
          - type: 'null'
          default: null
          description: Dropout rate of an IResNet in training, for SER-FIQ. None uses its project's rate (0 in arcface_torch).
          title: Dropout
        check:
          default: true
          description: Evaluate the model on the packaged faces, and stop if its error rate is far too high for a recognizer.
          title: Check
          type: boolean
        method:
          const: pretrained
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        trained_on:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - items:
              maxLength: 60
              pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
              type: string
            type: array
          default: []
          description: All of its training datasets. If an ID-3 omits this, the datasets of its generator remain unchecked.
          title: Trained On
      required:
      - weights
      title: PretrainedRecognizer
      type: object
    - additionalProperties: false
      description: 'An external matcher''s scores for `results/private/pairs/DATASET.csv`: two image names and a score per
        row.'
      properties:
        method:
          const: scores
        recipe:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: A named set of settings. Any key of your own overrules it.
          title: Recipe
        path:
          description: The file of results.
          title: Path
          type: string
        datasets:
          anyOf:
          - maxLength: 60
            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
            type: string
          - items:
              maxLength: 60
              pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
              type: string
            type: array
          - type: 'null'
          default: null
          description: 'The datasets that the results cover. By default all that have image files: the imported and the released.'
          title: Datasets
        column:
          anyOf:
          - type: string
          - type: 'null'
          default: null
          description: Name of the score column. By default the only such column.
          title: Column
        lower_is_better:
          default: false
          description: Whether the scores are distances instead of similarities.
          title: Lower Is Better
          type: boolean
      required:
      - path
      title: ScoresMatcher
      type: object
  ReleaseSettings:
    additionalProperties: false
    description: Contents of a release, in addition to its identity directories and its data card.
    properties:
      formats:
        default: []
        description: '`recordio` for arcface_torch, `verification` (a `.bin` and `pairs.txt`), `parquet`, `full_size` images.'
        items:
          enum:
          - recordio
          - verification
          - parquet
          - full_size
          type: string
        title: Formats
        type: array
      licence:
        default: not stated
        description: Licence under which the release is distributed.
        title: Licence
        type: string
    title: ReleaseSettings
    type: object
  Weights:
    additionalProperties: false
    description: A pretrained model. If no other key is needed, the value of `weights` can stand for the whole entry.
    properties:
      weights:
        description: A file, a URL, a hub repository (`owner/name` or `hf://owner/name@revision/file`), or a name from the
          catalog.
        minLength: 1
        title: Weights
        type: string
      sha256:
        anyOf:
        - pattern: ^[0-9a-fA-F]{64}$
          type: string
        - type: 'null'
        default: null
        description: A file with another checksum is refused.
        title: Sha256
      licence:
        anyOf:
        - type: string
        - type: 'null'
        default: null
        description: The weights' terms of use, for data cards.
        title: Licence
    required:
    - weights
    title: Weights
    type: object
  FilterLimits:
    additionalProperties: false
    description: A quality filter, in native units. A preset's name can stand for the whole entry, and null disables a limit.
    properties:
      preset:
        default: default
        description: The limits that apply where you set none.
        enum:
        - default
        - icao
        - none
        title: Preset
        type: string
      eye_distance:
        anyOf:
        - minimum: 0
          type: number
        - type: 'null'
        default: 90
        description: Minimum inter-eye distance, in pixels of the original image.
        title: Eye Distance
      relative_eye_distance:
        anyOf:
        - maximum: 1
          minimum: 0
          type: number
        - type: 'null'
        default: null
        description: Minimum inter-eye distance as a fraction of the image width, for small images.
        title: Relative Eye Distance
      luminance:
        anyOf:
        - maxItems: 2
          minItems: 2
          prefixItems:
          - maximum: 1
            minimum: 0
            type: number
          - maximum: 1
            minimum: 0
            type: number
          type: array
        - type: 'null'
        default:
        - 0.03
        - 0.8
        description: Range of the face's mean linear luminance.
        title: Luminance
      uniformity:
        anyOf:
        - maximum: 1
          minimum: 0
          type: number
        - type: 'null'
        default: 0.2
        description: Minimum overlap of the two cheeks' luminance histograms.
        title: Uniformity
      illumination:
        anyOf:
        - maximum: 1
          minimum: 0
          type: number
        - type: 'null'
        default: 0.2
        description: Maximum difference in luminance between one half of the face and the whole, as a fraction of the whole.
        title: Illumination
      yaw:
        anyOf:
        - minimum: 0
          type: number
        - type: 'null'
        default: 20
        description: Maximum absolute yaw, in degrees.
        title: Yaw
      pitch:
        anyOf:
        - minimum: 0
          type: number
        - type: 'null'
        default: 20
        description: Maximum absolute pitch, in degrees.
        title: Pitch
      roll:
        anyOf:
        - minimum: 0
          type: number
        - type: 'null'
        default: 20
        description: Maximum absolute roll, in degrees.
        title: Roll
      age:
        anyOf:
        - maxItems: 2
          minItems: 2
          prefixItems:
          - minimum: 0
            type: number
          - minimum: 0
            type: number
          type: array
        - type: 'null'
        default:
        - 18
        - 70
        description: Range of the estimated age, in years. It needs `quality.age`.
        title: Age
    title: FilterLimits
    type: object
  AdaSettings:
    additionalProperties: false
    description: Adaptive discriminator augmentation, with the `bgc` pipeline.
    properties:
      target:
        default: 0.6
        description: Target for the mean sign of the discriminator's logits on real images, which controls p.
        maximum: 1
        minimum: 0
        title: Target
        type: number
      max_p:
        default: 0.8
        description: Maximum of p, above which augmentations leak into the samples. 0 disables ADA.
        maximum: 1
        minimum: 0
        title: Max P
        type: number
      ramp_kimg:
        default: 500
        description: p needs at least this many thousand images to move by 1.
        exclusiveMinimum: 0
        title: Ramp Kimg
        type: number
    title: AdaSettings
    type: object
  IdentityLossSettings:
    additionalProperties: false
    description: The third player's losses. They apply only with `id3`.
    properties:
      weight:
        default: 0.05
        description: Weight of the CosFace loss in the generator's loss.
        minimum: 0
        title: Weight
        type: number
      bns_weight:
        default: 0.1
        description: Weight of the batch-norm statistics loss. 0 gives the paper's ablation.
        minimum: 0
        title: Bns Weight
        type: number
      scale:
        default: 64.0
        description: CosFace's s.
        exclusiveMinimum: 0
        title: Scale
        type: number
      margin_start:
        default: 0.0
        description: CosFace's initial m.
        maximum: 1
        minimum: 0
        title: Margin Start
        type: number
      margin_step:
        default: 0.05
        description: Increment of the margin.
        maximum: 1
        minimum: 0
        title: Margin Step
        type: number
      margin_epochs:
        default: 7
        description: Epochs between increments.
        exclusiveMinimum: 0
        title: Margin Epochs
        type: number
      margin_max:
        default: 0.35
        description: Maximum of the margin.
        maximum: 1
        minimum: 0
        title: Margin Max
        type: number
      learning_rate:
        default: 0.02
        description: SGD's learning rate for the CosFace head.
        exclusiveMinimum: 0
        title: Learning Rate
        type: number
      momentum:
        default: 0.9
        description: SGD's momentum for the head.
        maximum: 1
        minimum: 0
        title: Momentum
        type: number
    title: IdentityLossSettings
    type: object
  WarmStartSettings:
    additionalProperties: false
    description: Reconstruction pretraining of the generator before adversarial training. It is not in the paper.
    properties:
      epochs:
        default: 150
        description: Passes over the data.
        exclusiveMinimum: 0
        title: Epochs
        type: integer
      batch_size:
        default: 16
        description: Images per step.
        exclusiveMinimum: 0
        title: Batch Size
        type: integer
      learning_rate:
        default: 0.02
        description: Adam's learning rate. It decays to zero over the second half.
        exclusiveMinimum: 0
        title: Learning Rate
        type: number
      latent_noise:
        default: 0.35
        description: Standard deviation of the noise on each image's learned latent, which smooths the latent space.
        minimum: 0
        title: Latent Noise
        type: number
    title: WarmStartSettings
    type: object
additionalProperties: false
description: Every section is optional.
properties:
  name:
    anyOf:
    - maxLength: 200
      minLength: 1
      type: string
    - type: 'null'
    default: null
    description: The report's title, which its readers see. By default the study is named after its datasets.
    title: Name
  seed:
    default: 0
    description: Decides every random draw.
    minimum: 0
    title: Seed
    type: integer
  repeats:
    default: 1
    description: Train and sample everything under this many seeds, counted from `seed`, and report the means.
    maximum: 20
    minimum: 1
    title: Repeats
    type: integer
  precision:
    default: auto
    description: '`auto` is bf16 on devices with instructions for it. Other CPUs get fp32 with Winograd''s faster convolutions.'
    enum:
    - auto
    - fp32
    - bf16
    title: Precision
    type: string
  device:
    default: auto
    description: '`auto` is CUDA where torch finds it.'
    enum:
    - auto
    - cpu
    - cuda
    title: Device
    type: string
  detector:
    anyOf:
    - type: string
    - $ref: '#/$defs/Weights'
    default:
      weights: mtcnn
      sha256: null
      licence: null
    description: 'The face detector: `mtcnn`, or RetinaFace''s weights, such as `facexlib-retinaface`.'
  plugins:
    default: []
    description: Python files that declare methods of your own; see plugins.md. They are run.
    items:
      type: string
    title: Plugins
    type: array
  datasets:
    anyOf:
    - patternProperties:
        ^[A-Za-z0-9][A-Za-z0-9_.-]*$:
          $ref: '#/$defs/DatasetMethod'
      propertyNames:
        maxLength: 60
      type: object
    - type: 'null'
    default: {}
    description: Face sets, by name.
    title: Datasets
  generators:
    anyOf:
    - patternProperties:
        ^[A-Za-z0-9][A-Za-z0-9_.-]*$:
          $ref: '#/$defs/GeneratorMethod'
      propertyNames:
        maxLength: 60
      type: object
    - type: 'null'
    default: {}
    description: Generators, by name.
    title: Generators
  recognizers:
    anyOf:
    - patternProperties:
        ^[A-Za-z0-9][A-Za-z0-9_.-]*$:
          $ref: '#/$defs/RecognizerMethod'
      propertyNames:
        maxLength: 60
      type: object
    - type: 'null'
    default: {}
    description: Recognizers, by name. Each that the study can run is scored on every benchmark.
    title: Recognizers
  benchmarks:
    anyOf:
    - patternProperties:
        ^[A-Za-z0-9][A-Za-z0-9_.-]*$:
          $ref: '#/$defs/BenchmarkSettings'
      propertyNames:
        maxLength: 60
      type: object
    - type: 'null'
    default: {}
    description: Verification benchmarks, by name.
    title: Benchmarks
  lfw:
    anyOf:
    - $ref: '#/$defs/LfwFiles'
    - type: 'null'
    default:
      archive: null
      pairs: null
    description: Where the `lfw:` split comes from.
  evaluation:
    anyOf:
    - $ref: '#/$defs/EvaluationSettings'
    - type: 'null'
    default:
      impostors_per_image: 100
      bootstrap: 500
      judges: []
      reference: null
      baseline: null
      features: null
      realism_images: 5000
      metrics: {}
    description: How the datasets are scored.
  quality:
    anyOf:
    - $ref: '#/$defs/QualitySettings'
    - type: 'null'
    default:
      pose: null
      age: null
      algorithms: {}
      datasets: null
      benchmark: null
      starting_error: 0.05
      discard_limit: 0.2
    description: The filter's models, and SymFace's analyses.
  privacy:
    anyOf:
    - $ref: '#/$defs/PrivacySettings'
    - type: 'null'
    default:
      judges: null
      percentile: 99.0
      min_power: 0.5
      max_unsearched: 0.02
      unseen: null
      allow_unchecked: []
    description: The audit and the gate.
  cluster:
    anyOf:
    - $ref: '#/$defs/ClusterSettings'
    - type: 'null'
    default:
      account: null
      partition: null
      gpu_partition: null
      gpu_model: null
      gpus_per_node: null
      max_minutes: 1440
      max_memory_mb: null
      checkpoint_minutes: 10.0
      shards: auto
    description: Where and in how many pieces the jobs run.
  release:
    anyOf:
    - maxLength: 60
      pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
      type: string
    - items:
        maxLength: 60
        pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
        type: string
      type: array
    - patternProperties:
        ^[A-Za-z0-9][A-Za-z0-9_.-]*$:
          anyOf:
          - $ref: '#/$defs/ReleaseSettings'
          - type: 'null'
      propertyNames:
        maxLength: 60
      type: object
    default: {}
    description: 'The synthetic sets to release: a list of names, or names with settings.'
    title: Release
title: Study
type: object
