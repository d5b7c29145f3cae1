# Stands in for OAR's cpuset manager in containers. OAR runs it on each node of a job, with "init" then "clean".
# Without cpusets, a user's stray processes can only be killed as their last job on the node ends.
use strict;
use Fcntl ':flock';

my $job = eval join "", <STDIN>;
my $marks = "$job->{oar_tmp_directory}/running-$job->{user}";
open my $lock, ">", "$marks.lock" or die $!;
flock $lock, LOCK_EX;
if ($ARGV[0] eq "init") {
    mkdir $marks;
    mkdir "$marks/$job->{job_id}";
} else {
    rmdir "$marks/$job->{job_id}";
    system "oardodo", "pkill", "-KILL", "-U", $job->{user} if rmdir $marks;
}
