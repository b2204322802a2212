from tests.support import corpus
from tests.support.contract import case

TAUGHT = corpus.present("colour", "colours", "amount", "places")


@case(steps=3 * len(TAUGHT))
def distillation(lockstep, folder):
    teacher = lockstep.train(lockstep.tasks(*TAUGHT), "trainer.max_steps=8")
    unlabelled = [f"tasks.{name}.unlabelled={lockstep.home / f'{name}.val.jsonl'}" for name in TAUGHT]
    return [lockstep.tasks(*TAUGHT), f"teacher={teacher.dir}", *unlabelled]
