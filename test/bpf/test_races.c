/* Two packets at once, on two CPUs. Each round changes the delay between them. */
#include <linux/pkt_cls.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>

#include "test/bpf/flows.h"

#define ROUNDS 15000
#define ROUNDS_MS 5000 /* an emulated or busy machine stops early */
#define SHIFT_SPINS_MAX 1500
#define SPINS_BEFORE_YIELD 20000

struct racer {
	enum entrance from;
	struct frame frame;
	unsigned int delay;
	int action;
};

static struct racer racers[2];
static atomic_uint started, finished;
static atomic_bool stopping;
static cpu_set_t allowed;

static void run_on_cpu(int nth)
{
	cpu_set_t one;
	int cpu = -1;

	while (nth >= 0)
		nth -= !!CPU_ISSET(++cpu, &allowed);
	CPU_ZERO(&one);
	CPU_SET(cpu, &one);
	sched_setaffinity(0, sizeof(one), &one);
}

static void await_count(atomic_uint *count, unsigned int wanted)
{
	for (unsigned int spins = 0; *count != wanted && !stopping; spins++)
		if (spins > SPINS_BEFORE_YIELD)
			sched_yield();
}

static void send_after_delay(struct racer *racer)
{
	for (volatile unsigned int spins = 0; spins < racer->delay; spins++)
		;
	racer->action = step_send_frame(racer->from, &racer->frame, 0);
}

static void *second_cpu(void *unused)
{
	run_on_cpu(1);
	for (unsigned int round = 1;; round++) {
		await_count(&started, round);
		if (stopping)
			return NULL;
		send_after_delay(&racers[1]);
		finished = round;
	}
}

static void prepare(struct racer *racer, enum entrance from, const char *packet)
{
	racer->from = from;
	racer->delay = (unsigned int)random() % SHIFT_SPINS_MAX;
	frame_build(&racer->frame, packet, 64);
}

/* "$" in the packets is the round's port. */
static void race(enum entrance from, const char *packet, enum entrance other_from,
		 const char *other)
{
	prepare(&racers[0], from, packet);
	prepare(&racers[1], other_from, other);
	started++;
	send_after_delay(&racers[0]);
	await_count(&finished, started);
	assert_int_equal(racers[0].action, TC_ACT_REDIRECT);
	assert_int_equal(racers[1].action, TC_ACT_REDIRECT);
}

/* The thread starts here, so that it is in the rig's network namespace. */
static void each_round(void (*round)(void))
{
	uint64_t deadline = monotonic_ms() + ROUNDS_MS;
	pthread_t thread;

	assert_int_equal(started, 0);
	assert_int_equal(pthread_create(&thread, NULL, second_cpu, NULL), 0);
	for (frame_port = 1; frame_port <= ROUNDS && monotonic_ms() < deadline; frame_port++)
		round();
	stopping = true;
	pthread_join(thread, NULL);
	started = finished = 0;
	stopping = false;
	assert_counts_are_right();
}

static uint16_t port_at(const struct racer *racer, size_t offset)
{
	const uint8_t *port = racer->frame.bytes + racer->frame.l4_off + offset;

	return port[0] << 8 | port[1];
}

static void first_datagrams_cross(void)
{
	race(FROM_A, "udp a:$ > b:6", FROM_B, "udp b:6 > a:$");
	assert_int_equal(port_at(&racers[0], 0), frame_port);
	assert_int_equal(port_at(&racers[1], 0), 6);
}

static void both_ends_send_their_first_datagram_at_once(void)
{
	each_round(first_datagrams_cross);
}

static void first_datagrams_twice(void)
{
	race(FROM_A, "udp a:$ > svc:53", FROM_A, "udp a:$ > svc:53");
	assert_int_equal(port_at(&racers[0], 0), frame_port);
	assert_int_equal(port_at(&racers[1], 0), frame_port);
	assert_int_equal(port_at(&racers[0], 2), port_at(&racers[1], 2));
	assert_int_equal(leaves_from_port(FROM_B, "udp b:%u > a:$", port_at(&racers[0], 2)), 53);
}

static void one_socket_sends_its_first_two_datagrams_at_once(void)
{
	rig_service("svc", 53, IPPROTO_UDP, "b:1053 b:2053", (struct frontend_value){});
	each_round(first_datagrams_twice);
}

static void fins_cross(void)
{
	send_packet(FROM_A, "tcp a:$ > b:6 S");
	send_packet(FROM_B, "tcp b:6 > a:$ SA");
	send_packet(FROM_A, "tcp a:$ > b:6 A");
	race(FROM_A, "tcp a:$ > b:6 FA", FROM_B, "tcp b:6 > a:$ FA");
	race(FROM_A, "tcp a:$ > b:6 A seq=1002 ack=1002", FROM_B,
	     "tcp b:6 > a:$ A seq=1002 ack=1002");
	assert_int_equal(datapath_usage(rig)->counts.established, 0);
}

static void crossing_fins_close_the_connection(void)
{
	each_round(fins_cross);
}

static const struct scenario scenarios[] = {
	SCENARIO(both_ends_send_their_first_datagram_at_once),
	SCENARIO(one_socket_sends_its_first_two_datagrams_at_once),
	SCENARIO(crossing_fins_close_the_connection),
};

int main(void)
{
	if (sched_getaffinity(0, sizeof(allowed), &allowed) || CPU_COUNT(&allowed) < 2) {
		fputs("the race tests need two CPUs\n", stderr);
		return 1;
	}
	run_on_cpu(0);
	return scripts_main("races", NULL, 0, scenarios, ARRAY_SIZE(scenarios));
}
