from pathlib import Path

from job import RuleJob
from synthfaces.privacy.withdrawal import withdraw_releases
from synthfaces.study.ownership import load_record
from synthfaces.study.paths import PUBLIC_PAGES, RELEASES_DIRECTORY

with RuleJob() as job:
    fingerprints = {name: Path(file).read_text() for name, file in job.params.fingerprints.items()}
    withdraw_releases(load_record(study=job.study), fingerprints, RELEASES_DIRECTORY, PUBLIC_PAGES)
