/* The regular expression of a filter, a newline, and the text to search. */
#include "lib/flow/filter/regex.h"
#include "test/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	AUTO(free) char *input = fuzz_text(data, size);
	AUTO(free) struct regex *regex = NULL;
	char *text = input;

	if (regex_parse(&regex, strsep(&text, "\n")) == 0)
		regex_matches(regex, text ?: "");
	return 0;
}
