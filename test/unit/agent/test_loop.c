/* When the loop lets a starting agent become ready. */
#include <setjmp.h>
#include <stdarg.h>

#include "agent/core/reconciler.h"
#include "test/unit/scratch.h"

#include <cmocka.h>

static struct reconciler *source, *dependent;
static unsigned int dependent_steps, steps_when_ready;

/* As the routes do: the step that meets its own condition gives another module work. */
static int source_step(void *agent, uint64_t deadline_ns)
{
	agent_ready(agent, "source");
	reconciler_mark(dependent);
	return RECONCILE_DONE;
}

static int dependent_step(void *agent, uint64_t deadline_ns)
{
	assert_false(agent_is_ready(agent));
	return ++dependent_steps < 3 ? RECONCILE_MORE : RECONCILE_DONE;
}

static void on_readiness(struct agent *agent)
{
	steps_when_ready = dependent_steps;
	reconciler_mark(dependent);
	assert_true(agent_is_ready(agent));
	agent_stop(agent, 0);
}

static int open_module(struct agent *agent)
{
	static const struct reconciler_ops source_ops = { "source", .step = source_step };
	static const struct reconciler_ops dependent_ops = { "dependent", 10, dependent_step,
							     .delays_readiness = true };

	agent_not_ready(agent, "source", "it has not run");
	assert_int_equal(reconciler_new(&source, agent, &source_ops, agent), 0);
	assert_int_equal(reconciler_new(&dependent, agent, &dependent_ops, agent), 0);
	reconciler_mark(source);
	return 0;
}

static void test_only_the_first_readiness_waits_for_a_marked_reconciler(void **state)
{
	static const struct module module = { "test", .open = open_module,
					      .readiness_changed = on_readiness };
	static const struct module *const modules[] = { &module, NULL };
	AUTO(config_free) struct config *config = NULL;
	AUTO(agent_close) struct agent *agent = NULL;

	assert_int_equal(agent_config_new(&config, modules), 0);
	assert_int_equal(config_set(config, "runDir", "run"), 0);
	assert_int_equal(config_set(config, "metrics.address", ""), 0);
	assert_int_equal(agent_open(&agent, config, modules, false), 0);
	assert_int_equal(agent_run(agent), 0);
	assert_int_equal(steps_when_ready, 3);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(
			test_only_the_first_readiness_waits_for_a_marked_reconciler, scratch_enter,
			scratch_leave),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
