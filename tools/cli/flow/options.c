#include "tools/cli/flow/options.h"

#include <string.h>

static const struct cli_option ranges[] = { QUERY_RANGES(INPUT_OPTION){} };

static bool is_among(const struct cli_option *options, const char *name)
{
	for (; options->name; options++)
		if (strcmp(options->name, name) == 0)
			return true;
	return false;
}

static int add_parameter(struct selection *selection, const struct cli *cli, const char *name,
			 const char *value)
{
	AUTO(free) char *encoded = text_url_encode(value);
	AUTO(free) char *path = take(selection->path);
	AUTO(free) char *filters = NULL;
	struct parse_error error;
	uint64_t span_ms;

	if (query_set(&selection->query, name, value, &error))
		return cli_usage_error(cli, "%s", error.message);
	if (encoded)
		selection->path = text_printf("%s%c%s=%s", path ?: "/v1/flows", path ? '&' : '?',
					      name, encoded);
	if (!selection->path)
		return fail(-ENOMEM, "out of memory");
	if (strcmp(name, "for") == 0 && text_parse_duration(value, &span_ms) == 0)
		selection->span_ns = span_ms * NS_PER_MS;
	if (is_among(ranges, name))
		return 0;
	filters = selection->filters;
	selection->filters = text_printf("%s&%s=%s", filters ?: "", name, encoded);
	return selection->filters ? 0 : fail(-ENOMEM, "out of memory");
}

/* The range is written as in a URL: "since=30s&follow". */
static int add_range(struct selection *selection, const struct cli *cli, const char *range)
{
	AUTO(free) char *copy = strdup(range);
	int result = copy ? 0 : fail(-ENOMEM, "out of memory");

	for (char *rest = copy; rest && !result;) {
		char *value = strsep(&rest, "&");
		const char *name = strsep(&value, "=");

		result = add_parameter(selection, cli, name, value ?: "");
	}
	return result;
}

/* `--not --pod x` becomes the parameter not-pod=x. */
static int add_options(struct selection *selection, const struct cli *cli)
{
	static const struct cli_option filters[] = { INPUT_FILTER_OPTIONS{} };
	bool negated = false;
	int result = 0;

	for (size_t i = 0; i < cli->given_count && !result; i++) {
		const char *name = cli->given[i].option->name;
		bool is_filter = is_among(filters, name) && strcmp(name, "not") != 0;
		char full[64];

		if (negated && !is_filter)
			break;
		snprintf(full, sizeof(full), "%s%s", negated ? "not-" : "", name);
		negated = strcmp(name, "not") == 0;
		if (is_filter || is_among(ranges, name))
			result = add_parameter(selection, cli, full, cli->given[i].value);
	}
	return negated ? cli_usage_error(cli, "--not must be followed by a filter") : result;
}

int selection_read(struct selection *selection, const struct cli *cli, const char *default_range)
{
	const struct query *query = &selection->query;
	struct parse_error error;
	int result;

	if (query_init(&selection->query))
		return fail(-ENOMEM, "out of memory");
	result = add_options(selection, cli);
	if (result)
		return result;
	if (query_check(query, &error))
		return cli_usage_error(cli, "%s", error.message);
	if (!cli_flag(cli, "input-file"))
		return query_has_range(query) ? 0 : add_range(selection, cli, default_range);
	if (filter_needs_node(query->filter))
		return cli_usage_error(cli,
				       "--node-label needs an agent: files hold no such labels");
	if (query->follow)
		return cli_usage_error(cli,
				       "a file cannot be followed: pipe tail -f to --input-file -");
	return 0;
}

void selection_destroy(struct selection *selection)
{
	query_destroy(&selection->query);
	free(selection->path);
	free(selection->filters);
}
