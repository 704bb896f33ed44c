/*
 * Finds out which gateways work, with no help from the API server. A probe takes the way that pods'
 * packets take, and the gateway's dataplane answers it, so a gateway counts as working exactly
 * while it can serve the policy: also without its agent, and not before it has the policy and the
 * address.
 *
 * Rounds are counted and not time, so that an agent that stalls declares no gateway dead.
 */
#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>

#include "agent/egress/internal.h"
#include "agent/host/host.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"

#define ROUND_MS 300
#define ANSWERS_PER_TURN 1024

static void set_health(struct egress *egress, const struct egress_plan *plan,
		       struct egress_candidate *candidate, enum egress_health health)
{
	if (candidate->health == health)
		return;
	if (health == EGRESS_SILENT)
		log_warn("the egress gateway %s does not answer for %s", candidate->node->meta.name,
			 plan->policy->meta.name);
	else if (candidate->health == EGRESS_SILENT && health == EGRESS_ANSWERS)
		log_info("the egress gateway %s answers for %s", candidate->node->meta.name,
			 plan->policy->meta.name);
	egress->gateways_lost += candidate->health == EGRESS_ANSWERS && health == EGRESS_SILENT;
	candidate->health = health;
	egress->choices_stale = true;
	reconciler_mark(egress->reconciler);
}

static void note_answer(struct egress *egress, struct egress_plan *plan, __be32 gateway)
{
	for (size_t i = 0; i < plan->candidates.count; i++) {
		struct egress_candidate *each = &plan->candidates.items[i];

		if (candidate_is_local(egress, each) || candidate_address(egress, each) != gateway)
			continue;
		plan->probes[i] = (struct probe_state){};
		set_health(egress, plan, each, EGRESS_ANSWERS);
	}
}

static void read_answers(evutil_socket_t fd, short what, void *context)
{
	struct egress *egress = context;

	for (int turn = 0; turn < ANSWERS_PER_TURN; turn++) {
		struct sockaddr_in from = {};
		socklen_t size = sizeof(from);
		uint32_t id = 0;

		if (recvfrom(fd, &id, sizeof(id), 0, (struct sockaddr *)&from, &size) < 0)
			return;
		for (size_t i = 0; i < egress->plans.count; i++)
			if (egress->plans.items[i].id == id &&
			    from.sin_port == htons(EGRESS_PROBE_PORT))
				note_answer(egress, &egress->plans.items[i], from.sin_addr.s_addr);
	}
}

/* A probe that cannot be sent is one that gets no answer. */
static void send_probe(const struct egress *egress, uint32_t id, __be32 gateway)
{
	const struct in_pktinfo way = {
		.ipi_ifindex = (int)datapath_node(egress->agent->datapath)->tunnel_ifindex,
		.ipi_spec_dst = { host_addr(egress->agent->host, FAMILY_V4)->word[3] },
	};
	struct sockaddr_in to = { AF_INET, htons(EGRESS_PROBE_PORT), { gateway }, {} };
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(way))] = {};
	struct iovec payload = { &id, sizeof(id) };
	struct msghdr message = { &to, sizeof(to), &payload, 1, control, sizeof(control), 0 };
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);

	*header = (struct cmsghdr){ CMSG_LEN(sizeof(way)), IPPROTO_IP, IP_PKTINFO };
	memcpy(CMSG_DATA(header), &way, sizeof(way));
	if (way.ipi_ifindex && egress->probe_reader)
		sendmsg(event_get_fd(egress->probe_reader), &message, 0);
}

/* Answers come as fast as probes go, so they are read before they can fill the socket. */
static void send_round(struct egress *egress, struct egress_plan *plan, bool only_new)
{
	for (size_t i = 0; i < plan->candidates.count; i++) {
		const struct egress_candidate *each = &plan->candidates.items[i];

		if (candidate_is_local(egress, each) ||
		    (only_new && each->health != EGRESS_UNPROBED))
			continue;
		plan->probes[i].awaited = true;
		send_probe(egress, plan->id, candidate_address(egress, each));
	}
	if (egress->probe_reader)
		read_answers(event_get_fd(egress->probe_reader), EV_READ, egress);
}

static void judge_round(struct egress *egress, struct egress_plan *plan)
{
	bool any_answered = false;

	for (size_t i = 0; i < plan->candidates.count; i++)
		any_answered |= plan->candidates.items[i].health == EGRESS_ANSWERS &&
				!plan->probes[i].awaited;
	for (size_t i = 0; i < plan->candidates.count; i++) {
		struct probe_state *probe = &plan->probes[i];

		if (!probe->awaited)
			continue;
		if (++probe->missed == PROBES_MISSED_MAX)
			set_health(egress, plan, &plan->candidates.items[i], EGRESS_SILENT);
		if (any_answered && ++probe->missed_alone == PROBES_MISSED_MAX) {
			egress->choices_stale = true;
			reconciler_mark(egress->reconciler);
		}
	}
}

static void forget_health(struct egress *egress, struct egress_plan *plan)
{
	for (size_t i = 0; i < plan->candidates.count; i++) {
		plan->probes[i] = (struct probe_state){};
		if (!candidate_is_local(egress, &plan->candidates.items[i]))
			set_health(egress, plan, &plan->candidates.items[i], EGRESS_UNPROBED);
	}
}

static void open_socket(struct egress *egress)
{
	int fd = egress->probe_reader
			 ? -1
			 : socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return;
	egress->probe_reader = must(
		event_new(egress->agent->base, fd, EV_READ | EV_PERSIST, read_answers, egress));
	event_add(egress->probe_reader, NULL);
}

/* Before a handover the running programs may not know probes, so none is counted as missed. */
static void on_round(evutil_socket_t fd, short what, void *context)
{
	struct egress *egress = context;
	bool any_used = false;

	open_socket(egress);
	if (egress->probe_reader)
		read_answers(event_get_fd(egress->probe_reader), EV_READ, egress);
	for (size_t i = 0; i < egress->plans.count; i++) {
		struct egress_plan *plan = &egress->plans.items[i];

		if (plan->idle_passes >= IDLE_PASSES_MAX) {
			forget_health(egress, plan);
			continue;
		}
		any_used = true;
		if (datapath_is_live(egress->agent->datapath))
			judge_round(egress, plan);
		send_round(egress, plan, false);
	}
	if (any_used)
		timer_arm(egress->probe_timer, ROUND_MS);
	else
		probes_stop(egress);
}

void probes_use(struct egress *egress, struct egress_plan *plan)
{
	bool was_idle = plan->idle_passes >= IDLE_PASSES_MAX;

	plan->idle_passes = 0;
	if (!egress->probe_timer) {
		egress->probe_timer = must(evtimer_new(egress->agent->base, on_round, egress));
		timer_arm(egress->probe_timer, ROUND_MS);
		open_socket(egress);
	}
	if (was_idle)
		send_round(egress, plan, false);
}

void probes_refresh(struct egress *egress)
{
	for (size_t i = 0; i < egress->plans.count; i++)
		if (egress->plans.items[i].idle_passes < IDLE_PASSES_MAX)
			send_round(egress, &egress->plans.items[i], true);
}

void probes_stop(struct egress *egress)
{
	int fd = egress->probe_reader ? event_get_fd(egress->probe_reader) : -1;

	timer_free(take(egress->probe_reader));
	timer_free(take(egress->probe_timer));
	if (fd >= 0)
		close(fd);
}
