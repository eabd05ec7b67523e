# libgpuloss, without torch or Python. docs/c-library.md has the settings.
include buildsys/flags.mk

BUILD = build/libgpuloss
PREFIX ?= /usr/local
OBJCOPY ?= objcopy
CUDA_HOME ?= $(CUDA_PATH)
NVCC_CANDIDATES := $(if $(CUDA_HOME),$(CUDA_HOME)/bin/nvcc,nvcc /usr/local/cuda/bin/nvcc)
NVCC ?= $(firstword $(shell for file in $(NVCC_CANDIDATES); do command -v $$file; done))

version_part = $(shell sed -n 's/^.define GPULOSS_VERSION_$(1) //p' csrc/include/gpuloss.h)
VERSION := $(call version_part,MAJOR).$(call version_part,MINOR).$(call version_part,PATCH)
# Not the version's: no release breaks the ABI.
SONAME := libgpuloss.so.1

INCLUDES := -Icsrc -Icsrc/include -MMD -MP
OBJECTS := $(patsubst csrc/%,$(BUILD)/objects/%.o,$(wildcard csrc/core/*.c csrc/host/*.c))
COMPILE_C := $(CC) $(CORE_CFLAGS) -DGL_WITH_CUDA=$(if $(NVCC),1,0) $(CFLAGS) $(INCLUDES)
LIBRARIES := -lm

ifneq ($(NVCC),)
machine_code = $(subst .,,$(1))
KNOWN_CODES := $(shell $(NVCC) --list-gpu-code)
if_known = $(if $(filter sm_$(call machine_code,$(1)),$(KNOWN_CODES)),$(1))
known_of = $(strip $(foreach name,$(1),$(call if_known,$(name))))
VISIBLE := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sort -nu)
ARCHITECTURES ?= $(or $(call known_of,$(VISIBLE)),$(call known_of,$(DEFAULT_ARCHITECTURES)))
CODES := $(call machine_code,$(ARCHITECTURES))
GENCODE := $(foreach code,$(CODES),-gencode=arch=compute_$(code),code=sm_$(code)) \
  -gencode=arch=compute_$(lastword $(CODES)),code=compute_$(lastword $(CODES))
COMPILE_CUDA := $(NVCC) $(CORE_NVCCFLAGS) $(GENCODE) $(NVCCFLAGS) $(INCLUDES)

LIST_FORMULAS := sed -n 's/^.*\<X(\([a-z0-9_]*\), [0-9].*/\1/p' csrc/losses/table.h
KERNELS := $(filter-out %/instance.cu,$(wildcard csrc/cuda/*.cu))
OBJECTS += $(patsubst %,$(BUILD)/objects/formulas/%.o,$(shell $(LIST_FORMULAS))) \
  $(patsubst csrc/%,$(BUILD)/objects/%.o,$(KERNELS))
# A dry run names the toolkit's library folders, even where nvcc is only a wrapper script.
CUDA_FOLDERS := $(filter-out %/stubs,$(filter -L%,$(shell $(NVCC) --dryrun unused.o 2>&1 | tr -d '"')))
LIBRARIES += $(sort $(CUDA_FOLDERS)) -lcudart_static -lstdc++ -ldl -lrt -lpthread
endif

.PHONY: lib install architectures FORCE
lib: $(addprefix $(BUILD)/,lib/libgpuloss.so lib/libgpuloss.a lib/pkgconfig/gpuloss.pc include/gpuloss.h)
	@echo "libgpuloss $(VERSION) is in $(BUILD), with $(if $(NVCC),kernels for $(ARCHITECTURES),host code alone)."

install: lib
	for part in include lib; do mkdir -p "$(DESTDIR)$(PREFIX)/$$part" && \
	  cp -RP --remove-destination $(BUILD)/$$part/* "$(DESTDIR)$(PREFIX)/$$part/" || exit 1; done

architectures:
	@test -n '$(NVCC)' || { echo 'There is no nvcc to compile the kernels with.' && exit 1; }
	@$(MAKE) --no-print-directory -f buildsys/library.mk lib BUILD=build/architectures \
	  ARCHITECTURES='$(call known_of,$(DEFAULT_ARCHITECTURES))'

-include $(OBJECTS:.o=.d)

# Rewritten only when a setting changes, which then rebuilds the rest.
SETTINGS := $(COMPILE_C) $(COMPILE_CUDA) $(LDFLAGS)
$(BUILD)/objects/settings: FORCE
	@mkdir -p $(addprefix $(@D)/,core host cuda formulas) $(BUILD)/include $(BUILD)/lib/pkgconfig
	@test "$$(cat $@ 2>/dev/null)" = '$(SETTINGS)' || echo '$(SETTINGS)' > $@

$(BUILD)/objects/%.c.o: csrc/%.c $(BUILD)/objects/settings
	$(COMPILE_C) -c $< -o $@

$(BUILD)/objects/%.cu.o: csrc/%.cu $(BUILD)/objects/settings
	$(COMPILE_CUDA) -c $< -o $@

$(BUILD)/objects/formulas/%.o: csrc/cuda/instance.cu $(BUILD)/objects/settings
	$(COMPILE_CUDA) -DGL_FORMULA=$* -c $< -o $@

$(BUILD)/lib/libgpuloss.so: $(OBJECTS)
	echo '{ global: gpuloss_*; local: *; };' > $(BUILD)/objects/exports
	$(CC) -shared -Wl,-soname,$(SONAME),--version-script,$(BUILD)/objects/exports $(LDFLAGS) $^ \
	  $(LIBRARIES) -o $(@D)/$(SONAME)
	ln -sf $(SONAME) $@

# Merged into one object, whose other symbols can then be local.
$(BUILD)/lib/libgpuloss.a: $(OBJECTS)
	$(LD) -r --force-group-allocation $^ -o $(BUILD)/objects/gpuloss.o
	$(OBJCOPY) --wildcard --keep-global-symbol='gpuloss_*' $(BUILD)/objects/gpuloss.o
	$(AR) rcs $@ $(BUILD)/objects/gpuloss.o

$(BUILD)/include/gpuloss.h: csrc/include/gpuloss.h $(BUILD)/objects/settings
	cp $< $@

# Relative to itself, so the folder may be used where it is, or moved.
$(BUILD)/lib/pkgconfig/gpuloss.pc: csrc/include/gpuloss.h $(BUILD)/objects/settings
	printf '%s\n' 'prefix=$${pcfiledir}/../..' 'libdir=$${prefix}/lib' '' 'Name: gpuloss' \
	  'Description: Fused loss functions and their gradients' 'Version: $(VERSION)' \
	  'Cflags: -I$${prefix}/include' 'Libs: -L$${libdir} -lgpuloss' 'Libs.private: $(LIBRARIES)' > $@
