# Finish two jobs and kill a third with batchtools. The argument is Slurm, SGE or TORQUE.
library(batchtools)

scheduler <- commandArgs(trailingOnly = TRUE)
template <- switch(scheduler, Slurm = "slurm-simple", SGE = "sge-simple", TORQUE = "torque.tmpl")
# The only TORQUE template that batchtools ships contains the paths of one site.
writeLines(c(
  "#!/bin/bash", "#PBS -V -j oe -N <%= job.name %>", "#PBS -o <%= log.file %>",
  "#PBS -l walltime=<%= resources$walltime %>,nodes=1:ppn=1,vmem=<%= resources$memory %>M",
  "Rscript -e 'batchtools::doJobCollection(\"<%= uri %>\")'"
), "torque.tmpl")

registry <- makeRegistry("registry", conf.file = NA)
registry$cluster.functions <- get(paste0("makeClusterFunctions", scheduler))(template)
batchMap(function(seconds) { Sys.sleep(seconds); Sys.getenv("FARM_JOB") }, c(0, 0, 600))
submitJobs(resources = list(walltime = 900, memory = 1024, ncpus = 1, queue = "all.q"))
stopifnot(waitForJobs(1:2, sleep = 1, timeout = 180))
stopifnot(3 %in% findOnSystem()$job.id)
stopifnot(killJobs(3)$killed)
writeLines(unlist(reduceResultsList(1:2)), "jobs.txt")
