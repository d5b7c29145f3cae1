"""``submit`` on a script that builds its own cluster."""

import pytest

from dask_oarnight import OARNightCluster
from dask_oarnight.runs.folder import find

HEAD = "import sys\nfrom dask_oarnight import OARNightCluster as Cluster\n"


def test_a_flag_overrides_only_the_option_that_it_names(simulated_oar):
    site = simulated_oar
    call = "Cluster(nodes=2, walltime='2h', reservation='+5h', autosave=False, cores=len(sys.argv), name=sys.argv[0], **{})"
    site.script.write_text(HEAD + call)
    receipt = site.submit("--nodes", 1, "--name", "given").stdout
    request = find(site.state, "last").request
    assert (request.nodes.least, request.walltime) == (1, 7200)
    assert (request.reservation, request.cores) == ("+5h", None)
    assert "Taken from the script's OARNightCluster: walltime, reservation, autosave." in receipt
    assert "would tell: cores, **{}." in receipt

    run = OARNightCluster.book(
        site.script, backend="oar", state_directory=site.state, walltime="1h", snapshot=False
    )
    request = find(site.state, run.id).request
    assert (request.nodes.least, request.walltime) == (2, 3600)


def test_of_several_constructors_only_what_they_agree_on_is_taken(simulated_oar):
    site = simulated_oar
    site.script.write_text(
        HEAD + "Cluster(backend='local', walltime='2h') if sys.argv[1:] else Cluster(nodes=2, walltime='2h')"
    )
    assert "would tell: backend, nodes." in site.submit().stdout
    assert (find(site.state, "last").request.walltime, len(site.system.live())) == (7200, 1)


@pytest.mark.parametrize(("call", "message"), [("nodez=2", "Did you mean"), ("nodes='many'", "nodes:")])
def test_a_literal_that_the_constructor_would_refuse_is_refused(simulated_oar, call, message):
    simulated_oar.script.write_text(f"{HEAD}Cluster({call})")
    assert message in simulated_oar.submit(code=2).stderr
    assert not simulated_oar.system.jobs
