#include "tools/cli/suggest/policies.h"

#include <stdarg.h>
#include <string.h>

#include "lib/base/addr.h"
#include "lib/flow/aggregate/workload_selector.h"
#include "tools/cli/suggest/name_rules.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-"
#define POLICY_NAME_SIZE 200
#define TEXT_SIZE 700
#define LISTED_MAX 100

/* A workload that some policy is for, or would have to name. */
struct choice {
	const struct observed_peer *peer;
	cJSON *selector; /* NULL if none can be written */
	const struct workload *rival;
	bool unread; /* the workloads of its namespace are not known */
};

struct writer {
	const struct cli *cli;
	const struct observations *observations;
	ARRAY(, struct choice) choices; /* sorted */
};

bool policy_is_wanted(const struct cli *cli, const struct observed_peer *peer)
{
	return peer && peer->is_subject && policies_are_wanted(cli, peer->workload->namespace);
}

void print_comment(const char *format, ...)
{
	char text[3 * TEXT_SIZE];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	for (char *at = text; *at; at++) {
		if (*at < ' ' || *at > '~')
			*at = '?';
	}
	printf("#%s%s\n", *text ? " " : "", text);
}

/* Text is always quoted, since YAML would read no as a boolean and 1.0 as a number. */
static void print_quoted(const char *text)
{
	putchar('"');
	for (; *text; text++) {
		if (*text < ' ' || *text > '~' || *text == '"' || *text == '\\')
			printf("\\x%02x", (unsigned char)*text);
		else
			putchar(*text);
	}
	putchar('"');
}

static const char *describe_workload(char out[TEXT_SIZE], const struct workload *workload)
{
	snprintf(out, TEXT_SIZE, "%s %s/%s", workload->kind, workload->namespace, workload->name);
	return out;
}

static const char *describe_peer(char out[TEXT_SIZE], const struct observed_peer *peer)
{
	if (!peer)
		return "the API server";
	if (peer->workload)
		return describe_workload(out, peer->workload);
	snprintf(out, TEXT_SIZE, "%s", addr_text(&peer->addr));
	if (peer->name && *peer->name->name)
		text_append(out, TEXT_SIZE, " (%s)", peer->name->name);
	return out;
}

static int compare_choices(const void *left, const void *right)
{
	const struct choice *a = left, *b = right;

	return peer_compare(a->peer, b->peer);
}

static const struct choice *choice_of(const struct writer *writer, const struct observed_peer *peer)
{
	return bsearch(&(struct choice){ .peer = peer }, writer->choices.items,
		       writer->choices.count, sizeof(struct choice), compare_choices);
}

static const cJSON *selector_of(const struct writer *writer, const struct observed_peer *peer)
{
	const struct choice *found = choice_of(writer, peer);

	return found ? found->selector : NULL;
}

static bool is_relevant(const struct writer *writer, const struct observed_link *link)
{
	return policy_is_wanted(writer->cli, link->from) || policy_is_wanted(writer->cli, link->to);
}

static bool add_choice(struct writer *writer, const struct observed_peer *peer)
{
	return !peer_is_pods(peer) ||
	       array_push(writer->choices.items, writer->choices.count, { .peer = peer });
}

/*
 * Flows do not show idle workloads, so a selector made from them alone might match one. The
 * cluster's DNS is the exception: every distribution's kube-dns Service selects it by this label.
 */
static int choose_selector(const struct writer *writer, const struct inventory *inventory,
			   struct choice *choice)
{
	const struct workload *workload = choice->peer->workload;
	const char *app = flow_name_label(choice->peer->name, "k8s-app");
	bool covered = inventory_covers(inventory, workload);

	if (!covered && app && strcmp(app, "kube-dns") == 0 &&
	    strcmp(workload->namespace, "kube-system") == 0) {
		choice->selector = cJSON_Parse("{\"matchLabels\": {\"k8s-app\": \"kube-dns\"}}");
		return choice->selector ? 0 : -ENOMEM;
	}
	choice->unread = !covered;
	if (choice->unread && !cli_flag(writer->cli, "guess-selectors"))
		return -ENOENT;
	return workload_selector(&inventory->workloads, workload, &choice->selector,
				 &choice->rival);
}

static int choose_selectors(struct writer *writer, const struct inventory *inventory)
{
	const struct observations *observations = writer->observations;

	hash_for_each(const struct observed_peer, peer, &observations->peers) {
		if (policy_is_wanted(writer->cli, peer) && !add_choice(writer, peer))
			return -ENOMEM;
	}
	for (size_t i = 0; i < observations->links.count; i++) {
		const struct observed_link *link = &observations->links.items[i];

		if (!link->failure && is_relevant(writer, link) &&
		    !(add_choice(writer, link->from) && add_choice(writer, link->to)))
			return -ENOMEM;
	}
	if (!writer->choices.count)
		return 0;
	array_sort_unique(writer->choices.items, writer->choices.count, compare_choices);
	for (size_t i = 0; i < writer->choices.count; i++) {
		if (choose_selector(writer, inventory, &writer->choices.items[i]) == -ENOMEM)
			return -ENOMEM;
	}
	return 0;
}

/* A rule for a pod's address would admit whichever pod gets that address next. */
static bool can_name(const struct writer *writer, const struct observed_peer *peer)
{
	if (peer_is_pods(peer))
		return selector_of(writer, peer);
	return !peer || !peer->was_a_pods;
}

static bool gets_policy(const struct writer *writer, const struct observed_peer *peer)
{
	return policy_is_wanted(writer->cli, peer) && selector_of(writer, peer);
}

static bool has_failed(const struct writer *writer, const struct observed_link *link)
{
	return link->failure && is_relevant(writer, link);
}

static bool is_cut_off(const struct writer *writer, const struct observed_link *link)
{
	return !link->failure && !link->domain &&
	       ((gets_policy(writer, link->from) && !can_name(writer, link->to)) ||
		(gets_policy(writer, link->to) && !can_name(writer, link->from)));
}

static size_t list_links(const struct writer *writer, const char *title,
			 bool (*belongs)(const struct writer *, const struct observed_link *))
{
	char from[TEXT_SIZE], to[TEXT_SIZE];
	size_t count = 0;

	for (size_t i = 0; i < writer->observations->links.count; i++) {
		const struct observed_link *link = &writer->observations->links.items[i];

		if (!belongs(writer, link) || ++count > LISTED_MAX)
			continue;
		if (count == 1)
			printf("#\n# %s\n", title);
		print_comment("  %s -> %s %u/%s%s%s", describe_peer(from, link->from),
			      describe_peer(to, link->to), link->port, proto_text(link->proto),
			      link->failure ? ": " : "", link->failure ?: "");
	}
	if (count > LISTED_MAX)
		print_comment("  and %zu more", count - LISTED_MAX);
	return count;
}

static void list_unselectable(const struct writer *writer)
{
	char name[TEXT_SIZE], rival[TEXT_SIZE];
	size_t count = 0;

	for (size_t i = 0; i < writer->choices.count; i++) {
		const struct choice *choice = &writer->choices.items[i];

		if (choice->selector)
			continue;
		if (!count++)
			puts("#\n# These get no policy and are in no rule, because no selector can be written:");
		describe_peer(name, choice->peer);
		if (choice->unread && !cli_flag(writer->cli, "guess-selectors"))
			print_comment("  %s: it was not read, so its labels might admit others",
				      name);
		else if (choice->rival)
			print_comment("  %s: no lasting label tells it from %s; give it one", name,
				      describe_workload(rival, choice->rival));
		else
			print_comment("  %s: it has no label that outlasts a rollout; give it one",
				      name);
		log_warn("no selector can be written for %s", name);
	}
}

static void print_term(const cJSON *term, int indent)
{
	const cJSON *values = json_get(term, "values"), *value;
	const char *operator_name = json_string(term, "operator", "");

	printf("%*s- {key: ", indent, "");
	print_quoted(json_string(term, "key", ""));
	fputs(", operator: ", stdout);
	print_quoted(operator_name);
	cJSON_ArrayForEach(value, values) {
		fputs(value == values->child ? ", values: [" : ", ", stdout);
		print_quoted(json_string(value, "", ""));
	}
	puts(cJSON_GetArraySize(values) ? "]}" : "}");
}

static void print_selector(const struct writer *writer, const struct observed_peer *peer,
			   const char *field, int indent)
{
	const cJSON *labels = json_get(selector_of(writer, peer), "matchLabels");
	const cJSON *terms = json_get(selector_of(writer, peer), "matchExpressions");
	const cJSON *item;

	printf("%s:%s\n", field,
	       choice_of(writer, peer)->unread ? " # guessed from pods' labels" : "");
	if (cJSON_GetArraySize(labels))
		printf("%*smatchLabels:\n", indent + 2, "");
	cJSON_ArrayForEach(item, labels) {
		printf("%*s", indent + 4, "");
		print_quoted(item->string);
		fputs(": ", stdout);
		print_quoted(item->valuestring);
		putchar('\n');
	}
	if (cJSON_GetArraySize(terms))
		printf("%*smatchExpressions:\n", indent + 2, "");
	cJSON_ArrayForEach(item, terms)
		print_term(item, indent + 4);
}

static void print_address(const struct ip_addr *addr)
{
	printf("        - ipBlock: {cidr: \"%s/%d\"}\n", addr_text(addr),
	       addr_is_v4(addr) ? 32 : 128);
}

static void print_peer(const struct writer *writer, const struct observed_peer *subject,
		       const struct observed_peer *peer)
{
	if (!peer) {
		for (size_t i = 0; i < writer->observations->api_server.count; i++)
			print_address(&writer->observations->api_server.items[i].addr);
		return;
	}
	if (!peer->workload) {
		print_address(&peer->addr);
		return;
	}
	fputs("        - ", stdout);
	if (strcmp(peer->workload->namespace, subject->workload->namespace) != 0) {
		fputs("namespaceSelector:\n            matchLabels:\n"
		      "              kubernetes.io/metadata.name: ",
		      stdout);
		print_quoted(peer->workload->namespace);
		fputs("\n          ", stdout);
	}
	print_selector(writer, peer, "podSelector", 10);
}

static void print_rules(const struct writer *writer, const struct observed_peer *subject,
			bool egress)
{
	const struct observed_link *previous = NULL;
	char text[TEXT_SIZE];

	printf("  %s:", egress ? "egress" : "ingress");
	for (size_t i = 0; i < writer->observations->links.count; i++) {
		const struct observed_link *link = &writer->observations->links.items[i];
		const struct observed_peer *peer = egress ? link->to : link->from;

		if ((egress ? link->from : link->to) != subject || link->failure || link->domain ||
		    !can_name(writer, peer))
			continue;
		if (!previous || previous->from != link->from || previous->to != link->to) {
			printf("%s    - %s: ", previous ? "" : "\n", egress ? "to" : "from");
			print_comment("%s", describe_peer(text, peer));
			print_peer(writer, subject, peer);
			puts("      ports:");
		}
		previous = link;
		printf("        - {port: %u, protocol: %s}\n", link->port, proto_text(link->proto));
	}
	if (!previous)
		puts(" []");
}

static void format_base_name(char out[POLICY_NAME_SIZE], const struct observed_peer *peer)
{
	snprintf(out, POLICY_NAME_SIZE, "%s", peer->workload->name);
	for (; *out; out++)
		if (!strchr(NAME_CHARACTERS, *out))
			*out = '-';
}

/* Workloads of one name and different kinds get a number in their policies' names. */
static void print_name(const struct writer *writer, const struct observed_peer *subject,
		       bool with_namespace)
{
	char name[POLICY_NAME_SIZE], other[POLICY_NAME_SIZE];
	int duplicates = 0;

	format_base_name(name, subject);
	for (const struct choice *at = writer->choices.items; at->peer != subject; at++) {
		if (strcmp(at->peer->workload->namespace, subject->workload->namespace) != 0)
			continue;
		format_base_name(other, at->peer);
		duplicates += strcmp(name, other) == 0;
	}
	fputs("  name: ", stdout);
	if (with_namespace)
		printf("%.*s.", (int)strspn(subject->workload->namespace, NAME_CHARACTERS),
		       subject->workload->namespace);
	printf("%s-observed", name + strspn(name, "-"));
	if (duplicates)
		printf("-%d", duplicates + 1);
	putchar('\n');
}

static void print_policy(const struct writer *writer, const struct observed_peer *subject)
{
	puts("---\napiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata:");
	print_name(writer, subject, false);
	fputs("  namespace: ", stdout);
	print_quoted(subject->workload->namespace);
	fputs("\nspec:\n  ", stdout);
	print_selector(writer, subject, "podSelector", 2);
	puts("  policyTypes: [Ingress, Egress]");
	print_rules(writer, subject, false);
	print_rules(writer, subject, true);
}

/* The standard's kind must be in the Admin tier, since only that outranks the pod's isolation. */
static void print_name_policy(const struct writer *writer, const struct observed_peer *subject)
{
	bool cilium = cli_has_value(writer->cli, "names", "cilium");

	if (!has_name_rules(writer->observations, subject))
		return;
	puts(cilium ? "---\napiVersion: cilium.io/v2\nkind: CiliumNetworkPolicy\nmetadata:"
		    : "---\napiVersion: policy.networking.k8s.io/v1alpha2\n"
		      "kind: ClusterNetworkPolicy\nmetadata:");
	print_name(writer, subject, !cilium);
	fputs(cilium ? "  namespace: "
		     : "spec:\n  tier: Admin\n  priority: 1000\n  subject:\n    pods:\n"
		       "      namespaceSelector:\n        matchLabels:\n"
		       "          kubernetes.io/metadata.name: ",
	      stdout);
	print_quoted(subject->workload->namespace);
	fputs(cilium ? "\nspec:\n  " : "\n      ", stdout);
	print_selector(writer, subject, cilium ? "endpointSelector" : "podSelector",
		       cilium ? 2 : 6);
	print_name_rules(writer->observations, subject, cilium);
}

static bool any_is_unread(const struct writer *writer)
{
	for (size_t i = 0; i < writer->choices.count; i++)
		if (writer->choices.items[i].unread)
			return true;
	return false;
}

static int print_all(const struct writer *writer)
{
	bool guesses = cli_flag(writer->cli, "guess-selectors");
	size_t count = 0;

	if (guesses && any_is_unread(writer))
		print_comment(
			"Some workloads were not read, so a selector that is marked as guessed "
			"may match more than was seen.");
	list_unselectable(writer);
	if (list_links(writer,
		       "These worked, but WILL BE DENIED, because no rule can name one end:",
		       is_cut_off))
		log_warn("the policies deny some connections that worked: see their first lines");
	list_links(writer, "These were denied or got no answer, and are left out:", has_failed);
	for (size_t i = 0; i < writer->choices.count; i++) {
		if (gets_policy(writer, writer->choices.items[i].peer)) {
			print_policy(writer, writer->choices.items[i].peer);
			print_name_policy(writer, writer->choices.items[i].peer);
			count++;
		}
	}
	if (!guesses && any_is_unread(writer))
		return fail(CLI_FAILED,
			    "workloads that were not read are left out: " UNREAD_REMEDY);
	return count ? CLI_OK : fail(CLI_FAILED, "no policy can be written");
}

int policies_print(const struct cli *cli, const struct inventory *inventory)
{
	struct writer writer = { .cli = cli, .observations = inventory->observations };
	int result = choose_selectors(&writer, inventory);

	result = result ? fail(result, "out of memory") : print_all(&writer);
	for (size_t i = 0; i < writer.choices.count; i++)
		cJSON_Delete(writer.choices.items[i].selector);
	free(writer.choices.items);
	return result;
}
