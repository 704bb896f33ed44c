#include "tools/cli/map/page.h"

#include <event2/buffer.h>
#include <string.h>

#include "lib/base/embed.h"

EMBED(map_html, "tools/cli/map/web/page.html");
EMBED(map_style, "tools/cli/map/web/style.css");
EMBED(map_layout, "tools/cli/map/web/layout.js");
EMBED(map_draw, "tools/cli/map/web/draw.js");
EMBED(map_view, "tools/cli/map/web/view.js");
EMBED(map_live, "tools/cli/map/web/live.js");
EMBED(map_verdict, "tools/cli/map/web/verdict.js");
EMBED(map_dagre, "dagre.min.js");
EMBED(map_licences, "dagre-licences.txt");

/* A file has no header to say this in, and nothing in it that a nonce could keep out. */
#define FILE_POLICY                                                                   \
	"<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; " \
	"style-src 'unsafe-inline'; script-src 'unsafe-inline'; worker-src blob:; img-src data:\">\n"

DEFINE_AUTO(struct evbuffer *, evbuffer_free)

cJSON *map_to_json(struct flow_graph *graph, const struct totals *totals,
		   const struct flow_input *input)
{
	AUTO(cJSON_Delete) cJSON *map = cJSON_CreateObject();
	AUTO(totals_list_clear) struct totals_list list = {};
	char time[FLOW_TIME_SIZE];

	if (totals_list(totals, &list) || graph_add_totals(graph, &list))
		return fail((cJSON *)NULL, "out of memory");
	if (graph->begin_ns) {
		cJSON_AddStringToObject(map, "from", flow_time_format(time, graph->begin_ns));
		cJSON_AddStringToObject(map, "to", flow_time_format(time, graph->end_ns));
	}
	if (list.span.complete_ns > list.span.from_ns)
		cJSON_AddStringToObject(map, "completeFrom",
					flow_time_format(time, list.span.complete_ns));
	cJSON_AddNumberToObject(map, "seconds", graph_seconds(graph));
	cJSON_AddNumberToObject(map, "lostEvents", (double)input->lost);
	cJSON_AddBoolToObject(map, "incomplete", input->incomplete || input->gap_count);
	return graph_to_json(graph, map) ? take(map) : fail((cJSON *)NULL, "out of memory");
}

/* With "<" escaped, no name can close the script element that holds the data. */
static bool add_data(struct evbuffer *page, const cJSON *map)
{
	AUTO(free) char *json = cJSON_PrintUnformatted(map);
	bool failed = !json;

	evbuffer_add_printf(page, "<script type=\"application/json\" id=\"data\">");
	for (char *rest = json; rest;) {
		const char *part = strsep(&rest, "<");

		failed |= evbuffer_add_printf(page, "%s%s", part,
					      rest ? "\\u003c" : "</script>\n") < 0;
	}
	return !failed;
}

char *map_page(const cJSON *map, const char *nonce)
{
	AUTO(evbuffer_free) struct evbuffer *page = evbuffer_new();

	if (!page ||
	    evbuffer_add_printf(page,
				"<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n%s"
				"<style nonce=\"%s\">\n%s</style>\n%s<!--\n%s-->\n"
				"<script type=\"text/plain\" id=\"layout\">\n%s\n%s</script>\n",
				nonce ? "" : FILE_POLICY, nonce ?: "", map_style, map_html,
				map_licences, map_dagre, map_layout) < 0 ||
	    (map && !add_data(page, map)) ||
	    evbuffer_add_printf(page, "<script nonce=\"%s\">\n%s\n%s\n%s\n%s</script>\n",
				nonce ?: "", map_draw, map_view, map ? "" : map_verdict,
				map ? "show(JSON.parse($(\"data\").textContent));" : map_live) < 0)
		return NULL;
	return strndup((char *)evbuffer_pullup(page, -1), evbuffer_get_length(page));
}
