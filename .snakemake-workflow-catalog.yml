usage:
  mandatory-flags:
    desc: The workflow needs no flags of its own.
    flags: ""
  software-stack-deployment:
    conda: true
    apptainer: true
    apptainer+conda: false
  report: true
