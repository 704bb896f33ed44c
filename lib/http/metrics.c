#include "lib/http/metrics.h"

#include <event2/buffer.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"

#define LABEL_VALUE_MAX 1024

static const double bounds[HISTOGRAM_BUCKETS] = {
	0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05,
	0.1,	0.25,	 0.5,	 1,	2.5,	5,     10,   30,    60,
};

/* Prometheus rejects a whole scrape for one newline or one byte that is not UTF-8. */
static void add_escaped(struct evbuffer *out, const char *text, const char *special)
{
	char safe[LABEL_VALUE_MAX];

	for (text = text_escape(safe, sizeof(safe), text); *text;) {
		size_t plain = strcspn(text, special);

		evbuffer_add(out, text, plain);
		text += plain;
		if (*text)
			evbuffer_add_printf(out, "\\%c", *text++);
	}
}

static void add_sample(struct metrics *metrics, const char *suffix, const char *const *labels,
		       const char *le, double value)
{
	struct evbuffer *out = metrics->out;
	char separator = '{';

	evbuffer_add_printf(out, "%s%s", metrics->family, suffix);
	for (; labels && labels[0]; labels += 2) {
		evbuffer_add_printf(out, "%c%s=\"", separator, labels[0]);
		add_escaped(out, labels[1] ? labels[1] : "", "\\\"");
		evbuffer_add(out, "\"", 1);
		separator = ',';
	}
	if (le)
		evbuffer_add_printf(out, "%cle=\"%s\"", separator, le);
	if (le || separator == ',')
		evbuffer_add(out, "}", 1);

	if (isnan(value))
		evbuffer_add_printf(out, " NaN\n");
	else if (isinf(value))
		evbuffer_add_printf(out, " %cInf\n", value > 0 ? '+' : '-');
	else
		evbuffer_add_printf(out, value == floor(value) ? " %.0f\n" : " %.15g\n", value);
}

void metrics_family(struct metrics *metrics, const char *name, enum metric_type type,
		    const char *help)
{
	static const char *const types[] = { "counter", "gauge", "histogram" };

	metrics->family = name;
	evbuffer_add_printf(metrics->out, "# HELP %s ", name);
	add_escaped(metrics->out, help, "\\");
	evbuffer_add_printf(metrics->out, "\n# TYPE %s %s\n", name, types[type]);
}

void metrics_sample(struct metrics *metrics, const char *const *labels, double value)
{
	add_sample(metrics, "", labels, NULL, value);
}

void metrics_counter(struct metrics *metrics, const char *name, const char *help, double value)
{
	metrics_family(metrics, name, METRIC_COUNTER, help);
	metrics_sample(metrics, NULL, value);
}

void metrics_gauge(struct metrics *metrics, const char *name, const char *help, double value)
{
	metrics_family(metrics, name, METRIC_GAUGE, help);
	metrics_sample(metrics, NULL, value);
}

void histogram_observe(struct histogram *histogram, double seconds)
{
	size_t i = 0;

	while (i < HISTOGRAM_BUCKETS && seconds > bounds[i])
		i++;
	if (i < HISTOGRAM_BUCKETS)
		histogram->bucket[i]++;
	histogram->count++;
	histogram->sum += seconds;
}

void metrics_histogram(struct metrics *metrics, const char *const *labels,
		       const struct histogram *histogram)
{
	uint64_t total = 0;
	char le[16];

	for (size_t i = 0; i < HISTOGRAM_BUCKETS; i++) {
		total += histogram->bucket[i];
		snprintf(le, sizeof(le), "%g", bounds[i]);
		add_sample(metrics, "_bucket", labels, le, (double)total);
	}
	add_sample(metrics, "_bucket", labels, "+Inf", (double)histogram->count);
	add_sample(metrics, "_sum", labels, NULL, histogram->sum);
	add_sample(metrics, "_count", labels, NULL, (double)histogram->count);
}
