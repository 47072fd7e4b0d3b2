import dndfnet

SCALE = 2.0


@dndfnet.register_head("scaled")
class Scaled(dndfnet.ForestHead):
    def split_logits(self, logits, nodes):
        return SCALE * logits
