# Compiles the libraries that kubectl-weft carries into one archive. mk/portable.mk runs it, once
# their sources are there, with CC, AR, SYSTEM, SOURCES and OUT.
#
# Their own build systems would spend minutes on each platform, probing for what config/ states.

in = $(addprefix $(SOURCES)/$(1)/,$(addsuffix .c,$(2)))
on_windows = $(if $(filter windows,$(SYSTEM)),$(1),$(2))

CURL := $(filter-out %/macos.c %/dllmain.c, \
	$(wildcard $(call in,curl/lib,* curlx/* vauth/* vquic/vquic vtls/*)))
EVENT := buffer bufferevent bufferevent_filter bufferevent_pair bufferevent_ratelim bufferevent_sock \
	event evmap evutil evutil_rand evutil_time http listener log signal strlcpy \
	$(call on_windows,buffer_iocp bufferevent_async event_iocp evthread evthread_win32 win32select,poll)
FILES := $(call in,libevent,$(EVENT)) $(call in,cjson,cJSON) \
	$(wildcard $(call in,mbedtls/library,*) $(call in,libyaml/src,*) $(call in,zlib,*))

FLAGS_libevent := -D_GNU_SOURCE -I$(SOURCES)/libevent/compat \
	$(call on_windows,-I$(SOURCES)/libevent/WIN32-Code)
FLAGS_libyaml := -DYAML_VERSION_MAJOR=0 -DYAML_VERSION_MINOR=2 -DYAML_VERSION_PATCH=0 \
	-DYAML_VERSION_STRING='"0.2"'
FLAGS_zlib := -DHAVE_UNISTD_H
COMPILE = $(CC) -Os -w -DNDEBUG -MD -MP

.DELETE_ON_ERROR:
$(OUT)/libraries.a: $(OUT)/libraries/curl.o $(FILES:$(SOURCES)/%.c=$(OUT)/libraries/%.o)
	@rm -f $@
	$(AR) rcs $@ $^

# The files keep their dates when they are unpacked again, but their folder does not.
$(OUT)/libraries/%.o: $(SOURCES)/%.c $(SOURCES)
	@mkdir -p $(@D)
	$(COMPILE) $(FLAGS_$(firstword $(subst /, ,$*))) -c $< -o $@

# libcurl is written to compile as one file too, which takes a fraction of the time.
$(OUT)/libraries/curl.o: $(SOURCES)
	@mkdir -p $(@D)
	printf '#include "%s"\n' $(CURL:$(SOURCES)/curl/lib/%=%) >$(@:.o=.c)
	$(COMPILE) -DBUILDING_LIBCURL -DHAVE_CONFIG_H -I$(SOURCES)/curl/lib -c $(@:.o=.c) -o $@

-include $(wildcard $(OUT)/libraries/*.d $(OUT)/libraries/*/*.d $(OUT)/libraries/*/*/*.d)
