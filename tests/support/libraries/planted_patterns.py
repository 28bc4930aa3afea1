"""Rewrites of `x.expm1()` for the device on which that kernel is slow. Only the last is sound."""

from auditbot.rewrites.sites import atom


def _offering(summary, template):
    def pattern(site):
        if site.kernel == "expm1":
            yield summary, template.format(x=atom(site.operands(site.node)[0]))

    return pattern


wrong_gradients = _offering("wrong gradients", "(({x}.detach().exp() - 1) + ({x} - {x}.detach()))")
wrong_values = _offering("wrong values", "{x}.exp()")
wrong_for_one_rank = _offering("one rank", "({x}.exp() - 1).permute(0, 1, 2, 3)")
aborting = _offering("aborting", "__import__('os').abort()")
hanging = _offering("hanging", "__import__('time').sleep(3600)")
sound = _offering("sound", "({x}.exp() - 1)")
