/*
 * Prometheus text. Modules keep their own numbers and write them out for each scrape:
 *
 *	metrics_gauge(metrics, "weft_endpoints", "Pods on this node.", count);
 *	metrics_family(metrics, "weft_drops_total", METRIC_COUNTER, "Dropped packets.");
 *	metrics_sample(metrics, LABELS("reason", name), drops);
 */
#pragma once

#include "lib/base/util.h"

struct evbuffer;

enum metric_type {
	METRIC_COUNTER,
	METRIC_GAUGE,
	METRIC_HISTOGRAM,
};

struct metrics {
	struct evbuffer *out;
	const char *family;
};

/* Alternating names and values. Values may hold any text. NULL stands for no labels. */
#define LABELS(...) ((const char *const[]){ __VA_ARGS__, NULL })

/* Starts a family, once a scrape. Its samples follow. */
void metrics_family(struct metrics *metrics, const char *name, enum metric_type type,
		    const char *help);
void metrics_sample(struct metrics *metrics, const char *const *labels, double value);

/* A family with one sample and no labels. */
void metrics_counter(struct metrics *metrics, const char *name, const char *help, double value);
void metrics_gauge(struct metrics *metrics, const char *name, const char *help, double value);

/* Durations, in buckets from 100 microseconds to a minute. All zeroes is an empty one. */
#define HISTOGRAM_BUCKETS 18

struct histogram {
	uint64_t bucket[HISTOGRAM_BUCKETS];
	uint64_t count;
	double sum;
};

void histogram_observe(struct histogram *histogram, double seconds);

/* The samples of one histogram in a METRIC_HISTOGRAM family. */
void metrics_histogram(struct metrics *metrics, const char *const *labels,
		       const struct histogram *histogram);
