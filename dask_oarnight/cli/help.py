"""A long ``--help`` in groups, the common options first."""

import click

from dask_oarnight.options.request import OPTIONS

_OWN = "Common options"
_REST = "As in dask-jobqueue, and others"
_GROUPS = {
    _OWN: "reservation nodes walltime cores memory gpus cluster max_attempts autosave name experiment wait dry_run",
    "Where and how to book": "site backend queue project account properties job_types subnets policy booking "
    "after job share_night state",
    "What runs": "dask ranks_per_node one_per_node processes workers_per_gpu python job_script_prologue "
    "job_script_epilogue",
    "Code and data": "snapshot freeze inputs stage_in stage_out autosave_budget log_limit",
    "Failures and news": "notify hold_on_failure stall_warning task_timeout stop_margin retry_elsewhere health_check",
    "Security": "security encryption",
}


class GroupedHelp(click.Command):
    """For a command that takes the booking's options. Its own come with the common ones."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        records = {str(p.name): record for p in options if (record := p.get_help_record(ctx))}
        if "max_attempts" not in records:
            super().format_options(ctx, formatter)
            return
        groups = {
            title: [records.pop(name) for name in names.split() if name in records]
            for title, names in _GROUPS.items()
        }
        for name, record in records.items():
            groups.setdefault(_REST if name in OPTIONS else _OWN, []).append(record)
        for title, members in groups.items():
            if members:
                with formatter.section(title):
                    formatter.write_dl(members)
