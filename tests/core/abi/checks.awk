# Turns declarations, one on each line, into C that compiles after today's headers only if those still keep them.

function require(condition, complaint) {
    printf "_Static_assert(%s, \"%s\");\n", condition, complaint
}

# The name that a field or a function declares.
function name_in(declaration) {
    if (match(declaration, /\(\*[a-z0-9_]+\)\(/))
        return substr(declaration, RSTART + 2, RLENGTH - 4)
    sub(/[[(;].*/, "", declaration)
    sub(/.*[ *]/, "", declaration)
    return declaration
}

function braced(declaration) {
    sub(/^[^{]*[{] /, "", declaration)
    sub(/ [}][^}]*$/, "", declaration)
    return declaration
}

function check_field(type, field) {
    require("offsetof(" type ", " field ") == offsetof(struct old_" type ", " field ")", type "." field " has moved")
    require("SAME_TYPE(((" type " *)0)->" field ", ((struct old_" type " *)0)->" field ")",
            type "." field " has another type")
}

function check_struct(type, body,    count, fields, i) {
    print "struct old_" type " { " body " };"
    count = split(body, fields, ";")
    for (i = 1; i < count; i++) {
        if (name_in(fields[i]) != "reserved")
            check_field(type, name_in(fields[i]))
    }
    if (name_in(fields[1]) == "struct_size") {
        require("sizeof(" type ") >= sizeof(struct old_" type ")", type " has shrunk")
    } else {
        require("sizeof(" type ") == sizeof(struct old_" type ")", type " has another size")
        require("_Alignof(" type ") == _Alignof(struct old_" type ")", type " has another alignment")
    }
}

# The switch refuses two names for one value.
function check_enum(body,    count, values, i, sides, cases) {
    count = split(body, values, ", ")
    for (i = 1; i <= count; i++) {
        if (split(values[i], sides, " = ") != 2)
            print "#error " values[i] " needs an explicit value"
        require(sides[1] " == (" sides[2] ")", sides[1] " has another value")
        cases = cases " case " sides[1] ":"
    }
    print "void distinct_" NR "(int value) { switch (value) {" cases " break; } }"
}

BEGIN { print "#define SAME_TYPE(a, b) __builtin_types_compatible_p(__typeof__(a), __typeof__(b))" }

/^\/\// { next }

# The compiler refuses a second definition that differs.
/^#define/ {
    print "#ifndef " name_in($2) "\n#error " name_in($2) " is gone\n#endif\n" $0
    next
}

/^typedef struct [a-z0-9_]+ [{]/ {
    check_struct($3, braced($0))
    next
}

/^(typedef )?enum / {
    if ($1 == "typedef")
        require("sizeof(" $3 ") == 4", $3 " has another size")
    check_enum(braced($0))
    next
}

/^struct [A-Za-z0-9_]+;$/ { next }

# A function or a typedef. It must be there already, and the compiler refuses a second declaration that differs.
{
    sub(/ [{].*/, ";")
    print "__typeof__(" name_in($0) ") *uses_" NR ";\n" $0
}
