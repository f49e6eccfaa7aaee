# Every device holds every array whole.
params: {}
